#pragma once

#include <vector>

#include "communicator/device/device.h"

namespace aiv {

// Captured launches, with the device memory that they stage through.
class Graph {
 public:
  Graph(Device& device, aclmdlRI model, uint64_t id, std::vector<Pool::Lease> memory);
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  // The number of the last call made before the capture ended, which is the same on every rank.
  uint64_t id() const { return id_; }
  aclmdlRI model() const { return model_; }

 private:
  Device& device_;
  aclmdlRI model_;
  uint64_t id_;
  uint32_t fork_generation_;
  std::vector<Pool::Lease> memory_;
};

}  // namespace aiv
