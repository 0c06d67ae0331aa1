// Python's actions, for the envs of a native kernel.
#pragma once

#include "batch/batch.hpp"
#include "bridge/python.hpp"
#include "kernels/bulk_stepper.hpp"

namespace fastenv {

// `actions` is an array or a list, with one action per row. Throws unless all can be taken.
void take_actions(envs::BulkStepper& stepper, py::handle actions, const Batch& batch);

}  // namespace fastenv
