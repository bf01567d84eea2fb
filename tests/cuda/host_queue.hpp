// A queue that is the host. It runs a kernel's threads one after another; those of a team as
// coroutines, which take turns at each exchange. The Python package's tests use it too.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fakequant/cuda/prebuilt.hpp>
#include <functional>
#include <memory>

namespace fakequant::test {

class HostThread {
 public:
  std::int64_t number() const { return number_; }
  float& scratch(int i) { return scratch_[i]; }

  template <class T>
  T exchange(T value, int distance) {
    return offer(value, own_ ^ distance);
  }
  float read(float value, int lane) { return offer(value, lane); }

 private:
  friend class HostQueue;
  static constexpr std::size_t kStackBytes = std::size_t{1} << 20;

  static void require(bool holds, const char* rule) {
    if (holds) return;
    std::fprintf(stderr, "HostQueue: %s\n", rule);
    std::abort();
  }

  /// All the others have made the same offer by the time that this one runs again.
  template <class T>
  T offer(T value, int other) {
    require(other >= 0 && other < team_, "a thread exchanges only within its team");
    HostThread* const team = this - own_;
    const int turn = turns_++;
    std::memcpy(&offered_[turn % 2], &value, sizeof value);
    swapcontext(&context_, &team[(own_ + 1) % team_].context_);
    require(team[other].turns_ > turn, "all the threads of a team exchange equally often");
    std::memcpy(&value, &team[other].offered_[turn % 2], sizeof value);
    return value;
  }

  std::int64_t number_ = 0;
  int own_ = 0;
  int team_ = 1;
  int turns_ = 0;
  double offered_[2] = {};
  float scratch_[detail::gpu::kScratchFloats] = {};
  ucontext_t context_ = {};
  std::unique_ptr<char[]> stack_;
};

class HostQueue {
 public:
  detail::gpu::Workspace* workspace() const {
    static thread_local const auto memory = [] {
      auto fresh = std::make_unique<detail::gpu::Workspace>();
      std::memset(static_cast<void*>(fresh.get()), 0xFF, sizeof *fresh);
      return fresh;
    }();
    return memory.get();
  }

  template <class Kernel>
  void launch(std::int64_t threads, int team, const Kernel& kernel) const {
    static_assert(sizeof kernel <= 4096);
    run(threads, team, [&](HostThread& thread) { kernel(thread); });
  }

 private:
  using Body = std::function<void(HostThread&)>;

  struct Team {
    HostThread threads[detail::gpu::kBlockThreads];
    const Body* body;
    int started;
  };

  static Team& shared_team() {
    static thread_local const auto team = std::make_unique<Team>();
    return *team;
  }

  /// It runs a team too many, and backwards, since a GPU promises no order.
  static void run(std::int64_t threads, int size, const Body& body) {
    const detail::StandardFloats floats;
    Team& team = shared_team();
    team.body = &body;
    for (std::int64_t first = detail::divide_up(threads, size) * size; first >= 0; first -= size) {
      for (int i = 0; i < size; ++i) {
        HostThread& thread = team.threads[i];
        thread.number_ = first + i;
        thread.own_ = i;
        thread.team_ = size;
        thread.turns_ = 0;
      }
      size == 1 ? body(team.threads[0]) : run_in_turns(team, size);
    }
  }

  static void run_in_turns(Team& team, int size) {
    ucontext_t caller;
    for (int i = 0; i < size; ++i)
      start(team.threads[i], i + 1 < size ? &team.threads[i + 1].context_ : &caller);
    team.started = 0;
    swapcontext(&caller, &team.threads[0].context_);
  }

  static void start(HostThread& thread, ucontext_t* next) {
    if (!thread.stack_) {
      thread.stack_.reset(new char[HostThread::kStackBytes]);
      getcontext(&thread.context_);
    }
    thread.context_.uc_stack = {thread.stack_.get(), 0, HostThread::kStackBytes};
    thread.context_.uc_link = next;
    makecontext(
        &thread.context_,
        [] {
          Team& team = shared_team();
          (*team.body)(team.threads[team.started++]);
        },
        0);
  }
};

}  // namespace fakequant::test

#if defined(FAKEQUANT_COMPILED) && !defined(FAKEQUANT_HOST_PART)
FAKEQUANT_CUDA_PARTS(extern template, fakequant::test::HostQueue);
#endif
