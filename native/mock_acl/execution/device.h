// The use count of each device, which creates and destroys its default context.
#pragma once

#include <cstdint>

namespace aiv::mock {

void set_device(int32_t device);
void reset_device(int32_t device);
bool is_device_set(int32_t device);

}  // namespace aiv::mock
