// One env's part of a reply, as it is being written.
#pragma once

#include <cstdint>

#include "ipc/protocol.hpp"
#include "ipc/wire.hpp"

namespace fastenv {

struct Turn {
  // The record that is open.
  struct Draft {
    std::size_t flags_at = 0;
    std::uint32_t row = 0;
    std::uint16_t flags = 0;
  };

  void open_record(std::uint32_t row, std::uint16_t flags) {
    draft = {.flags_at = reply->size() + sizeof(row), .row = row, .flags = flags};
    reply->put(row, flags);
  }

  void close_record() const { reply->patch(draft.flags_at, draft.flags); }

  void next_record(std::uint32_t row, std::uint16_t flags = 0) {
    close_record();
    open_record(row, flags);
  }

  template <typename Write>
  void field(std::uint16_t bit, const Write& write) {
    reply->sized(write);
    draft.flags |= bit;
  }

  // What has been written so far survives if the env raises later in its turn.
  void keep() {
    kept = draft;
    kept_size = reply->size();
  }

  void return_to_kept() {
    reply->rewind(kept_size);
    draft = kept;
  }

  Writer* reply;
  std::uint32_t env_id;
  std::uint32_t slot = 0;
  Activity activity = Activity::kCall;
  double reset_seconds = 0;
  Draft draft{};
  Draft kept{};
  std::size_t kept_size = 0;
};

}  // namespace fastenv
