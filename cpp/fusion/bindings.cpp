#include "fusion/bindings.hpp"

#include "bridge/bindings.hpp"

namespace fastenv {

void bind_fusion(py::module_ module) {
  fusion::bind_guard(module);
  fusion::bind_shortcuts(module);
  fusion::bind_thin_wrappers(module);
  fusion::bind_mujoco(module);
  fusion::bind_atari(module);
}

}  // namespace fastenv
