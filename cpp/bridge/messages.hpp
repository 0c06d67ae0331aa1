// Taking requests apart and starting replies, by the grammar in ipc/protocol.hpp.
#pragma once

#include <cstdint>
#include <utility>

#include "bridge/codec/value_format.hpp"
#include "ipc/protocol.hpp"
#include "ipc/wire.hpp"

namespace fastenv {

inline Request kind_of(Bytes request) { return Reader(request).get<Request>(); }

inline bool is_call(Request kind) { return kind == Request::kCall || kind == Request::kPost; }

inline bool has_whole_reply(Request kind) {
  return kind == Request::kAdvance || kind == Request::kCall;
}

// Of a request that is not a call.
inline std::uint32_t first_env_of(Bytes request) {
  Reader reader(request);
  reader.take(sizeof(Request) + sizeof(std::uint32_t));
  return reader.get<std::uint32_t>();
}

// Starts a Reply::kOne, and returns the position of its time.
inline std::size_t begin_arrival(Writer& reply, std::uint32_t env_id) {
  reply.rewind();
  reply.put(Reply::kOne, env_id, 0.0);
  return reply.size() - sizeof(double);
}

// Gives `take` each env's id, and a request of the same kind for that env alone.
template <typename Take>
void split_request(Bytes request, const Take& take) {
  Reader reader(request);
  const bool calls = is_call(reader.get<Request>());
  if (calls) {
    skip_value(reader);
  } else {
    reader.get<std::uint32_t>();
  }
  const Bytes head = request.first(request.size() - reader.rest().size());
  Bytes rest;  // Calls may share it.
  while (!reader.done()) {
    const auto env_id = reader.get<std::uint32_t>();
    Writer part;
    part.append(head.data(), head.size());
    part.put(env_id);
    if (calls) {
      rest = reader.get<std::uint8_t>() == 0 ? reader.sized() : rest;
      part.put(std::uint8_t{0}, static_cast<std::uint32_t>(rest.size()));
    } else {
      part.put(reader.get<Command>());
      part.put(reader.get<std::uint8_t>());
      rest = skip_value(reader);
    }
    part.append(rest.data(), rest.size());
    take(env_id, std::move(part));
  }
}

}  // namespace fastenv
