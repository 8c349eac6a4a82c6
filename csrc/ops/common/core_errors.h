#pragma once

#include <c10/util/Exception.h>

#include <stdexcept>

namespace hotops::ops {

// Gives the core's exceptions their Python types, where torch would make each a RuntimeError.
template <class Call>
auto with_python_errors(const Call& call) {
  try {
    return call();
  } catch (const std::out_of_range& error) {
    C10_THROW_ERROR(IndexError, error.what());
  } catch (const std::invalid_argument& error) {
    C10_THROW_ERROR(ValueError, error.what());
  }
}

}  // namespace hotops::ops
