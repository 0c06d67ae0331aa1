#include "bridge/serving.hpp"

#include "core/platform.hpp"
#include "core/wait_detector.hpp"

namespace fastenv {

void serve(Stepper& stepper, Channel& channel, int home_cpu, const py::object& on_waiting) {
  platform::HomeCpu home(home_cpu);
  WaitDetector detector;
  stepper.report_progress_to(&channel.progress());
  for (;;) {
    const Channel::Wake wake = without_gil([&] { return channel.await_message(home); });
    if (wake == Channel::Wake::kHungUp) {
      stepper.report_progress_to(nullptr);
      return;
    }
    if (wake == Channel::Wake::kSignal) {
      checked(PyErr_CheckSignals());
      continue;
    }
    const bool is_watching = detector.is_watching();
    if (is_watching) {
      detector.begin_step();
    }
    channel.send(stepper.serve(channel.receive()));
    const std::uint32_t steps = stepper.steps_in_last_request();
    if (is_watching && steps > 1 && detector.end_step(steps)) {
      on_waiting();
    }
  }
}

}  // namespace fastenv
