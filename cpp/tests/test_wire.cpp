#include <cstdint>

#include "ipc/wire.hpp"
#include "tests/check.hpp"

using namespace fastenv;
using namespace fastenv::testing;

namespace {

void values_come_back_in_order_at_any_alignment() {
  Writer writer;
  for (int index = 0; index < 1000; ++index) {
    writer.put(static_cast<std::uint8_t>(index));
    writer.put(index * 0.5);
  }
  Reader reader(writer.bytes());
  for (int index = 0; index < 1000; ++index) {
    check(reader.get<std::uint8_t>() == static_cast<std::uint8_t>(index));
    check(reader.get<double>() == index * 0.5);
  }
  check(reader.done());
}

void sized_fields_nest() {
  Writer writer;
  writer.sized([&] {
    writer.sized([&] { writer.append("abc", 3); });
    writer.sized([] {});
  });
  Reader outer(writer.bytes());
  Reader inner(outer.sized());
  check(text_of(inner.sized()) == "abc");
  check(inner.sized().empty() && inner.done() && outer.done());
}

void reading_past_the_end_throws() {
  Writer writer;
  writer.put<std::uint32_t>(5);
  writer.append("abcd", 4);
  check(throws<MalformedMessage>([&] { Reader(writer.bytes()).sized(); }));
  check(throws<MalformedMessage>([] { Reader(bytes_of("abc")).get<std::uint32_t>(); }));
}

void a_message_past_the_limit_is_refused_and_the_writer_is_unharmed() {
  Writer writer;
  writer.append("abc", 3);
  check(throws<MessageTooLarge>([&] { writer.extend(kMaxMessageBytes - 2); }));
  check(throws<MessageTooLarge>([&] { writer.extend(SIZE_MAX); }));
  check(text_of(writer.bytes()) == "abc");
}

}  // namespace

int main() {
  return run({values_come_back_in_order_at_any_alignment, sized_fields_nest,
              reading_past_the_end_throws,
              a_message_past_the_limit_is_refused_and_the_writer_is_unharmed});
}
