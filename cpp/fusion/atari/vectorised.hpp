// Chooses vector instructions at run time.
#pragma once

namespace fastenv::atari {

#ifdef __x86_64__

inline bool has_avx2() { return __builtin_cpu_supports("avx2"); }

// Everything that `work` calls is inlined here, and so compiled a second time. The target has no
// fused multiply-add, which would change results.
template <typename Work>
[[gnu::target("avx2"), gnu::flatten]] void run_with_avx2(const Work& work) {
  work();
}

#endif

// Runs `work`, compiled for the widest vectors that help on this processor.
template <typename Work>
void vectorised(const Work& work) {
#ifdef __x86_64__
  if (has_avx2()) {
    run_with_avx2(work);
    return;
  }
#endif
  work();
}

}  // namespace fastenv::atari
