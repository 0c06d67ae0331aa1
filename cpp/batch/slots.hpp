// The memory that shards write observations into.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ipc/memory.hpp"

namespace fastenv {

// Each slot holds one whole batch of observations. Slot 0 is always copied out of. The others can
// be leased, which hands a batch to its user with no copy; a slot is written again only once its
// lease has ended. A leased slot becomes private memory when the process forks or the slots are
// destroyed, so that a lease behaves like any other array.
//
// For use by one thread at a time; a lease may end, and a fork may happen, on any thread.
class Slots {
 public:
  // Keeps its slot's memory valid, even after the Slots have gone.
  using Lease = std::shared_ptr<const Mapping>;

  // `file` is shared with the workers, and begins with their Alarm. If it is not open, the memory
  // is private.
  Slots(Descriptor file, std::size_t slot_bytes, std::uint32_t count);
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;
  Slots(Slots&&) = delete;
  Slots& operator=(Slots&&) = delete;
  ~Slots();

  // Chooses the slot for the next batch: the first free leasable one, or else slot 0.
  std::uint32_t choose();

  [[nodiscard]] std::byte* data(std::uint32_t slot) const {
    return slots_.at(slot).mapping->data();
  }
  [[nodiscard]] Lease lease(std::uint32_t slot);
  [[nodiscard]] std::size_t slot_bytes() const { return slot_bytes_; }

 private:
  struct Slot {
    enum class Memory : std::uint8_t { kShared, kPrivate, kRetired };
    std::shared_ptr<Mapping> mapping;
    Memory memory = Memory::kShared;
    [[nodiscard]] bool is_leased() const { return mapping.use_count() > 1; }
  };

  static void before_fork();
  [[nodiscard]] std::shared_ptr<Mapping> map(std::size_t slot) const;
  void make_leases_private() noexcept;

  Descriptor file_;
  std::size_t slot_bytes_;
  std::vector<Slot> slots_;
};

}  // namespace fastenv
