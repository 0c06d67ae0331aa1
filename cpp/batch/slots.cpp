#include "batch/slots.hpp"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "ipc/alarm.hpp"

namespace fastenv {
namespace {

struct Registry {
  std::mutex mutex;  // Held across a fork.
  std::vector<Slots*> all;
};

// Never destroyed, as a batch may outlive the static objects.
Registry& registry() {
  static auto* const instance = new Registry();
  return *instance;
}

void after_fork() { registry().mutex.unlock(); }

}  // namespace

Slots::Slots(Descriptor file, std::size_t slot_bytes, std::uint32_t count)
    : file_(std::move(file)), slot_bytes_(round_up_to_pages(std::max<std::size_t>(slot_bytes, 1))) {
  if (file_.is_open()) {
    file_.reserve(Alarm::file_bytes() + (slot_bytes_ * count));
  }
  for (std::uint32_t slot = 0; slot < count; ++slot) {
    slots_.push_back({.mapping = map(slot)});
  }
  static const int installed = pthread_atfork(before_fork, after_fork, after_fork);
  static_cast<void>(installed);
  const std::scoped_lock lock(registry().mutex);
  registry().all.push_back(this);
}

Slots::~Slots() {
  const std::scoped_lock lock(registry().mutex);
  make_leases_private();
  std::erase(registry().all, this);
}

std::shared_ptr<Mapping> Slots::map(std::size_t slot) const {
  return std::make_shared<Mapping>(file_, Alarm::file_bytes() + (slot * slot_bytes_), slot_bytes_);
}

void Slots::before_fork() {
  registry().mutex.lock();
  for (Slots* slots : registry().all) {
    slots->make_leases_private();
  }
}

void Slots::make_leases_private() noexcept {
  for (Slot& slot : slots_) {
    if (file_.is_open() && slot.is_leased() && slot.memory == Slot::Memory::kShared) {
      const bool copied = slot.mapping->make_private(file_);
      slot.memory = copied ? Slot::Memory::kPrivate : Slot::Memory::kRetired;
    }
  }
}

std::uint32_t Slots::choose() {
  if (slots_.size() == 1) {
    return 0;
  }
  const std::scoped_lock lock(registry().mutex);
  for (std::uint32_t index = 1; index < slots_.size(); ++index) {
    Slot& slot = slots_[index];
    if (slot.memory == Slot::Memory::kPrivate) {
      slot = {.mapping = map(index)};  // The lease keeps the private copy to itself.
    }
    if (slot.memory == Slot::Memory::kShared && !slot.is_leased()) {
      return index;
    }
  }
  return 0;
}

Slots::Lease Slots::lease(std::uint32_t slot) {
  const std::scoped_lock lock(registry().mutex);
  return slots_.at(slot).mapping;
}

}  // namespace fastenv
