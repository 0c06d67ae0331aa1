// Just enough of a test runner that the C++ tests need nothing but a compiler.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <initializer_list>
#include <source_location>
#include <string_view>

#include "ipc/wire.hpp"

namespace fastenv::testing {

inline void check(bool holds, std::source_location where = std::source_location::current()) {
  if (!holds) {
    static_cast<void>(std::fprintf(stderr, "%s:%u: check failed\n", where.file_name(),
                                   static_cast<unsigned>(where.line())));
    std::abort();
  }
}

template <typename Error, typename Work>
bool throws(const Work& work) {
  try {
    work();
  } catch (const Error&) {
    return true;
  }
  return false;
}

inline Bytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string_view text_of(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline int run(std::initializer_list<void (*)()> tests) noexcept {
  for (const auto test : tests) {
    test();
  }
  return EXIT_SUCCESS;
}

}  // namespace fastenv::testing
