// Each family's binding adds its handlers to the table that the module hands to Python.
#pragma once

#include <vector>

#include "common/device.h"
#include "xla/ffi/api/c_api.h"

namespace jaxgrad {

struct Handler {
  const char* name;
  const char* platform;
  XLA_FFI_Handler* execute;
  XLA_FFI_Handler* initialize = nullptr;
};
using Handlers = std::vector<Handler>;

// CUDA loads a kernel at its first launch, and waits for the device to do so, which can hang beside a collective.
// So the handler also runs in XLA's initialize stage, before any part of the program, just to load what it will launch.
template <XLA_FFI_Handler* kExecute>
Handler cuda_handler(const char* name) {
  return {name, "CUDA", kExecute, [](XLA_FFI_CallFrame* frame) {
            XLA_FFI_CallFrame rehearsal = *frame;
            rehearsal.stage = XLA_FFI_ExecutionStage_EXECUTE;
            cuda::only_loading = true;
            XLA_FFI_Error* error = kExecute(&rehearsal);
            cuda::only_loading = false;
            return error;
          }};
}

namespace rnn {
void add_handlers(Handlers& handlers);
void add_traced_handlers(Handlers& handlers);
}  // namespace rnn
namespace graph {
void add_handlers(Handlers& handlers);
}
namespace conv {
void add_handlers(Handlers& handlers);
}
namespace dropout {
void add_handlers(Handlers& handlers);
}

}  // namespace jaxgrad
