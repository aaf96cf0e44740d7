// The extension module oarlock._core. Its signatures are repeated in _core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <exception>

#include "oarlock/error.h"
#include "oarlock/runtime.h"
#include "oarlock/tensor.h"
#include "python/bindings.h"

namespace nb = nanobind;

namespace {

void translate_errors(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const oarlock::ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const oarlock::TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const oarlock::MemoryError& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  // A daemon thread may hold a pattern when the interpreter exits, and that is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_errors);
  const nb::exception<oarlock::DeviceError> device_error(module, "DeviceError", PyExc_RuntimeError);
  const nb::exception<oarlock::SingularMatrixError> singular_matrix_error(
      module, "SingularMatrixError", nb::module_::import_("numpy.linalg").attr("LinAlgError"));

  module.attr("MAX_RANK") = oarlock::kMaxRank;
  module.def("version", oarlock::version);
  module.def("instruction_set", oarlock::instruction_set);
  module.def("num_threads", oarlock::num_threads);
  module.def("set_num_threads", oarlock::set_num_threads, nb::arg("count"));
  oarlock::python::bind_pattern(module);
  oarlock::python::bind_packed_weight(module);
  oarlock::python::bind_sparse(module);
  oarlock::python::bind_operators(module);
}
