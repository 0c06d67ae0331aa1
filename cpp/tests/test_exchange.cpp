#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "ipc/channel.hpp"
#include "ipc/exchange.hpp"
#include "tests/check.hpp"

using namespace fastenv;
using namespace fastenv::testing;
using namespace std::chrono_literals;

namespace {

using Answer = std::function<std::string(const std::string&)>;

struct Ends {
  Ends() {
    std::array<int, 2> sockets{};
    check(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()) == 0);
    Descriptor file = Descriptor::anonymous_file();
    far = std::make_shared<Channel>(Channel::End::kWorker, Descriptor::duplicate(file.number()),
                                    Descriptor(sockets[1]));
    near = std::make_shared<Channel>(Channel::End::kMain, std::move(file), Descriptor(sockets[0]));
  }

  std::shared_ptr<Channel> near;
  std::shared_ptr<Channel> far;
};

// A worker on a thread. It leaves without a reply when it is told to "die", and answers
// "each abc" letter by letter.
class Worker {
 public:
  explicit Worker(const Answer& answer) {
    Ends ends;
    channel = std::move(ends.near);
    thread_ = std::thread([own = std::move(ends.far), answer]() mutable {
      const std::string no_effort(sizeof(Effort), '\0');
      platform::HomeCpu home(0);
      while (own->await_message(home) == Channel::Wake::kMessage) {
        const std::string request(text_of(own->receive()));
        if (request == "die") {
          break;
        }
        if (request.starts_with("each ")) {
          for (const char letter : request.substr(5)) {
            own->send(bytes_of(std::string{static_cast<char>(Reply::kOne), letter} + no_effort));
          }
        } else {
          own->send(bytes_of(static_cast<char>(Reply::kWhole) + answer(request) + no_effort));
        }
      }
      own.reset();
    });
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  Worker(Worker&&) = delete;
  Worker& operator=(Worker&&) = delete;
  ~Worker() {
    channel->hang_up();
    thread_.join();
  }

  std::shared_ptr<Channel> channel;

 private:
  std::thread thread_;
};

std::string twice(const std::string& text) { return text + text; }

void post(Exchange& exchange, std::initializer_list<std::string> requests) {
  exchange.begin_round();
  std::size_t index = 0;
  for (const std::string& request : requests) {
    exchange.connections()[index++].request.append(request.data(), request.size());
  }
  exchange.send();
}

void finish(Exchange& exchange) {
  while (!exchange.wait(50ms)) {
  }
}

void messages_of_any_size_reach_the_right_shards() {
  const Worker first(twice);
  const Worker second(twice);
  Exchange exchange;
  exchange.connect(0, first.channel);
  exchange.connect(1, second.channel);
  for (std::size_t size = 1; size < 5'000'000; size = (size * 3) + 1) {
    const std::string large(size, 'a');
    post(exchange, {large, "b"});
    finish(exchange);
    check(text_of(exchange.connections()[0].reply) == twice(large));
    check(text_of(exchange.connections()[1].reply) == "bb");
    post(exchange, {"", "c"});
    finish(exchange);
    check(exchange.connections()[0].state == Exchange::State::kIdle);
    check(text_of(exchange.connections()[1].reply) == "cc");
  }
}

void a_wait_resumes_after_a_timeout_and_a_death_shows_beside_a_slow_shard() {
  std::atomic<bool> may_answer = false;
  const Worker dying(twice);
  const Worker slow([&](const std::string& request) {
    may_answer.wait(false);
    return request;
  });
  Exchange exchange;
  exchange.connect(0, dying.channel);
  exchange.connect(1, slow.channel);
  post(exchange, {"die", "late"});
  while (exchange.connections()[0].state != Exchange::State::kLost) {
    check(!exchange.wait(5ms));
  }
  check(throws<std::logic_error>([&] { exchange.begin_round(); }));
  may_answer = true;
  may_answer.notify_all();
  finish(exchange);
  check(text_of(exchange.connections()[1].reply) == "late");

  const Worker replacement(twice);
  exchange.connect(0, replacement.channel);
  post(exchange, {"new"});
  finish(exchange);
  check(text_of(exchange.connections()[0].reply) == "newnew");
}

void no_more_shards_work_at_once_than_allowed() {
  std::atomic<int> working = 0;
  const Answer alone = [&](const std::string& request) {
    check(++working == 1);
    std::this_thread::sleep_for(1ms);
    --working;
    return request;
  };
  const std::array<Worker, 3> workers{Worker(alone), Worker(alone), Worker(alone)};
  Exchange exchange(1);
  for (std::size_t index = 0; index < workers.size(); ++index) {
    exchange.connect(index, workers[index].channel);
  }
  for (int round = 0; round < 20; ++round) {
    post(exchange, {"a", "b", "c"});
    finish(exchange);
    check(text_of(exchange.connections()[2].reply) == "c");
  }
}

std::string arrived(Exchange& exchange) {
  std::string letters;
  for (Reader rest(exchange.arrivals()); !rest.done();) {
    letters += text_of(rest.sized());
  }
  return letters;
}

void posts_are_answered_beside_a_round_and_a_death_keeps_what_came_before() {
  const Worker worker(twice);
  Exchange exchange;
  exchange.connect(0, worker.channel);
  exchange.post(0, bytes_of("each abc"), 3);
  post(exchange, {"x"});
  exchange.post(0, bytes_of("each de"), 2);
  finish(exchange);
  exchange.await_arrivals(5, 20s);
  check(arrived(exchange) == "abcde" && text_of(exchange.connections()[0].reply) == "xx");

  exchange.clear_arrivals();
  exchange.post(0, bytes_of("each f"), 1);
  exchange.post(0, bytes_of("die"), 1);
  exchange.await_arrivals(2, 20s);
  check(arrived(exchange) == "f" && exchange.cuts() == 1 && exchange.connections()[0].was_cut);
  exchange.post(0, bytes_of("each g"), 1);
  check(exchange.cuts() == 2 && exchange.connections()[0].arrivals_due == 0);
}

bool is_readable(int descriptor) {
  pollfd watched{.fd = descriptor, .events = POLLIN, .revents = 0};
  return poll(&watched, 1, 0) == 1;
}

void a_broadcast_wakes_only_its_proxy_and_a_lone_request_only_its_own_channel() {
  const Ends wake_proxy;
  const std::array<Ends, 2> connections;
  Exchange exchange;
  for (std::size_t index = 0; index < connections.size(); ++index) {
    connections.at(index).near->broadcast_through(wake_proxy.near);
    exchange.connect(index, connections.at(index).near);
  }
  const int door = wake_proxy.far->begin_sleep(1);
  const int first = connections[0].far->begin_sleep(1);
  const int second = connections[1].far->begin_sleep(1);
  post(exchange, {"a", "b"});
  check(is_readable(door) && !is_readable(first) && !is_readable(second));
  check(text_of(connections[0].far->receive()) == "a" &&
        text_of(connections[1].far->receive()) == "b");
  check(wake_proxy.far->end_sleep(true));
  exchange.post(1, bytes_of("c"), 0);
  check(!is_readable(door) && !is_readable(first) && is_readable(second));
}

}  // namespace

int main() {
  return run({messages_of_any_size_reach_the_right_shards,
              a_wait_resumes_after_a_timeout_and_a_death_shows_beside_a_slow_shard,
              no_more_shards_work_at_once_than_allowed,
              a_broadcast_wakes_only_its_proxy_and_a_lone_request_only_its_own_channel,
              posts_are_answered_beside_a_round_and_a_death_keeps_what_came_before});
}
