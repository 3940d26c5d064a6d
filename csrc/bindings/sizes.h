// A size crosses as an int, or as a SymInt whose node's `_handle` names its formula.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "support/size.h"

namespace tx::bindings {

bool load_size(pybind11::handle source, Size& size);
pybind11::handle cast_size(const Size& size);

}  // namespace tx::bindings

namespace pybind11::detail {

template <>
struct type_caster<tx::Size> {
  PYBIND11_TYPE_CASTER(tx::Size, const_name("int"));

  bool load(handle source, bool) { return tx::bindings::load_size(source, value); }
  static handle cast(const tx::Size& size, return_value_policy, handle) { return tx::bindings::cast_size(size); }
};

template <>
struct type_caster<tx::Sizes> : list_caster<tx::Sizes, tx::Size> {};

}  // namespace pybind11::detail
