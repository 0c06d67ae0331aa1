#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <random>
#include <string>
#include <thread>

#include "ipc/ring.hpp"
#include "tests/check.hpp"

using namespace fastenv;
using namespace fastenv::testing;

namespace {

struct Queue {
  Queue(const Descriptor& file, unsigned side)
      : writer(file, side, released), reader(file, side, released) {}
  std::atomic<std::uint64_t> released = 0;
  RingWriter writer;
  RingReader reader;
};

Descriptor ring_file() {
  Descriptor file = Descriptor::anonymous_file();
  file.reserve(first_ring_file_bytes());
  return file;
}

std::string numbered(std::size_t number) {
  const std::size_t longest = number % 97 == 0 ? 40'000 : 300;
  std::string text((number * 7919) % longest, static_cast<char>('a' + (number % 26)));
  return text;
}

void bursts_in_both_directions_keep_every_message_until_the_next_read() {
  for (unsigned seed = 0; seed < 8; ++seed) {
    const Descriptor file = ring_file();
    std::deque<Queue> queues;
    queues.emplace_back(file, 0);
    queues.emplace_back(file, 1);
    struct Progress {
      std::size_t written = 0;
      std::size_t read = 0;
      Bytes last;
    };
    std::array<Progress, 2> sides{};
    std::mt19937 random(seed);
    for (int burst = 0; burst < 300; ++burst) {
      const std::size_t side = random() % 2;
      auto& [written, read, last] = sides.at(side);
      for (auto count = random() % (2U << seed); count > 0; --count) {
        queues[side].writer.write(bytes_of(numbered(written++)));
      }
      check(read == 0 || text_of(last) == numbered(read - 1));
      for (auto count = random() % (3U << seed); count > 0 && read < written; --count) {
        last = queues[side].reader.read();
        check(text_of(last) == numbered(read++));
      }
    }
  }
}

void a_reader_on_another_thread_sees_every_message() {
  constexpr std::size_t kMessages = 20'000;
  const Descriptor file = ring_file();
  Queue queue(file, 1);
  std::atomic<std::size_t> written = 0;
  std::thread writer([&] {
    for (; written < kMessages; ++written) {
      queue.writer.write(bytes_of(numbered(written)));
    }
  });
  for (std::size_t read = 0; read < kMessages; ++read) {
    while (read == written) {
      std::this_thread::yield();
    }
    check(text_of(queue.reader.read()) == numbered(read));
  }
  writer.join();
}

}  // namespace

int main() {
  return run({bursts_in_both_directions_keep_every_message_until_the_next_read,
              a_reader_on_another_thread_sees_every_message});
}
