// Observations into a batch's slot, in a shard, and out of it, in the main process.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "batch/batch.hpp"
#include "batch/slots.hpp"
#include "bridge/codec/codec.hpp"
#include "bridge/python.hpp"

namespace fastenv {

// An observation is a tree of leaves. Array leaves have a block each in every slot; the rest
// travel in the reply. Each end builds its own Observations from the same list of leaves.
//
// Slot 0 always has every row's last observation, where neither an env nor the user can change it.
// Large leaves are copied on from there to the batch's own slot, if it has one, by the shard.
class Observations {
 public:
  // Below this size, a leaf's batch is cheaper to copy than to lease.
  static constexpr std::size_t kLeaseBytes = std::size_t{32} << 10U;
  static constexpr std::uint32_t kLeasableSlots = 4;

  // `leaves` are fastenv._spaces.layout.Leaf objects. A negative descriptor means private memory.
  Observations(const py::list& leaves, std::size_t rows, int descriptor);

  [[nodiscard]] bool has_objects() const { return objects_ != 0; }
  std::uint32_t choose_slot() { return slots_->choose(); }

  // All of slot 0, where an observation is one array of floats.
  [[nodiscard]] float* floats() const { return reinterpret_cast<float*>(slots_->data(0)); }

  // Writes one row's array leaves. `runner` checks and casts what does not fit as it is.
  void store(std::uint32_t slot, std::size_t row, py::handle observation, py::handle runner) const;

  // Likewise for a block's rows, whose leaves are all arrays. It writes only slot 0.
  void store_block(std::size_t first, std::size_t rows, py::handle observations,
                   py::handle runner) const;

  // Shows some rows' last array leaves in a batch's slot.
  void repeat(std::uint32_t slot, std::size_t first, std::size_t rows = 1) const;

  // Some rows' last array leaves as bytes, leaf after leaf, for a main process on another machine.
  void pack(std::span<const std::uint32_t> rows, Writer& packed) const;
  void unpack(std::uint32_t slot, std::span<const std::uint32_t> rows, Bytes packed) const;

  // One row's last observation, as a list of leaves.
  [[nodiscard]] py::list load_row(std::size_t row, const py::tuple& objects) const;

  // One row's other leaves.
  [[nodiscard]] py::tuple objects(py::handle observation, py::handle runner) const;

  // One item per leaf: an array, or a list with one object per row. It all belongs to the user.
  // Large leaves are leased from `slot`, unless that is 0; some rows only can be had from slot 0.
  py::list load(std::uint32_t slot, const Batch& batch, const Selection& rows, Codec& codec);

 private:
  struct Leaf {
    py::object description;
    py::tuple path;
    int type = NPY_NOTYPE;  // NPY_NOTYPE unless it is an array leaf.
    std::vector<npy_intp> batch_shape;
    std::size_t row_bytes = 0;
    std::size_t offset = 0;
    bool is_large = false;

    [[nodiscard]] py::object find(py::handle observation, py::handle runner) const;
    [[nodiscard]] bool is_exactly(py::handle value) const;
    [[nodiscard]] bool try_store(py::handle value, std::byte* target) const;
  };

  [[nodiscard]] std::byte* place(std::uint32_t slot, const Leaf& leaf, std::size_t row) const;
  [[nodiscard]] py::object gathered_array(const Leaf& leaf, const Selection& rows) const;
  py::object leased_array(const Leaf& leaf, std::uint32_t slot);

  std::vector<Leaf> leaves_;
  std::size_t rows_;
  std::size_t objects_ = 0;
  std::unique_ptr<Slots> slots_;
};

}  // namespace fastenv
