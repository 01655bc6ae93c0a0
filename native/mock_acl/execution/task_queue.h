#pragma once

#include <atomic>
#include <utility>

#include "mock_acl/execution/task.h"

namespace aiv::mock {

// A queue for one producer and one consumer at a time, with no lock between them.
//
// Its nodes form one list: unused ones, the last finished, then the pending ones. The producer takes its next
// node from the unused end, so a stream in steady use alternates between two and allocates nothing.
class TaskQueue {
 public:
  uint64_t submitted() const { return submitted_.load(std::memory_order_acquire); }
  uint64_t completed() const { return completed_.load(std::memory_order_acquire); }

  uint64_t pending() const {
    const uint64_t done = completed();
    return submitted() - done;
  }

  // `fill` gets a reused task, whose members hold stale values.
  template <typename Fill>
  void push(Fill fill) {
    if (oldest_ == finished_.load(std::memory_order_acquire)) [[unlikely]]
      oldest_ = new Node{{}, oldest_};
    Node* node = oldest_;
    fill(node->task);
    oldest_ = node->next;
    newest_->next = node;
    newest_ = node;
    submitted_.store(submitted_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  // The consumer's side, for when pending() is not 0.
  Task& front() { return finished_.load(std::memory_order_relaxed)->next->task; }

  void pop() {
    finished_.store(finished_.load(std::memory_order_relaxed)->next, std::memory_order_release);
    completed_.store(completed_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  // The producer's side.
  void free_unused_nodes() {
    while (oldest_ != finished_.load(std::memory_order_acquire)) delete std::exchange(oldest_, oldest_->next);
  }

 private:
  struct Node {
    Task task;
    Node* next = nullptr;  // Undefined in the newest node.
  };

  Node* oldest_ = new Node;
  Node* newest_ = oldest_;
  std::atomic<Node*> finished_{oldest_};
  std::atomic<uint64_t> submitted_{0};
  std::atomic<uint64_t> completed_{0};
};

}  // namespace aiv::mock
