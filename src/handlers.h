// Each family's binding adds its handlers to the table that the module hands to Python.
#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jaxgrad {

struct Handler {
  const char* name;
  const char* platform;
  XLA_FFI_Handler* function;
};
using Handlers = std::vector<Handler>;

namespace rnn {
void add_handlers(Handlers& handlers);
}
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
