// The extension module oarlock._core. Its signatures are repeated in _core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <exception>

#include "base/message.h"
#include "oarlock/abi.h"
#include "oarlock/error.h"
#include "oarlock/runtime.h"
#include "oarlock/tensor.h"
#include "python/bindings.h"
#include "python/gil.h"
#include "python/numpy.h"

namespace nb = nanobind;

namespace {

template <class Kind>
void translate(PyObject* type) {
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* payload) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Kind& error) {
          // Unlike PyErr_SetString, this takes a user's text that is not UTF-8.
          PyErr_Format(static_cast<PyObject*>(payload), "%s", error.what());
        }
      },
      type);
}

template <class Kind>
void define_error(nb::module_& module, const char* name, nb::handle base) {
  PyObject* type =
      PyErr_NewException(oarlock::concat("oarlock.", name).c_str(), base.ptr(), nullptr);
  if (type == nullptr) nb::raise_python_error();
  module.attr(name) = nb::handle(type);
  translate<Kind>(type);
}

}  // namespace

NB_MODULE(_core, module) {
  // A daemon thread may hold a pattern when the interpreter exits, and that is no leak.
  nb::set_leak_warnings(false);
  oarlock::python::import_numpy();
  oarlock::python::find_main_thread();
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const oarlock::Interrupted&) {
      // What the signal's handler raised is still set.
    }
  });
  // The last is tried first.
  translate<oarlock::Error>(PyExc_RuntimeError);
  translate<oarlock::ValueError>(PyExc_ValueError);
  translate<oarlock::TypeError>(PyExc_TypeError);
  translate<oarlock::MemoryError>(PyExc_MemoryError);
  define_error<oarlock::BuildError>(module, "BuildError", PyExc_RuntimeError);
  define_error<oarlock::DeviceError>(module, "DeviceError", PyExc_RuntimeError);
  define_error<oarlock::SingularMatrixError>(
      module, "SingularMatrixError", nb::module_::import_("numpy.linalg").attr("LinAlgError"));

  module.attr("MAX_RANK") = oarlock::kMaxRank;
  module.attr("ABI_VERSION") = OARLOCK_ABI_VERSION;
  module.def("version", oarlock::version);
  module.def("instruction_set", oarlock::instruction_set);
  module.def("num_threads", [] {
    return std::min(oarlock::num_threads(),
                    oarlock::python::loader_threads().value_or(oarlock::kMaxThreads));
  });
  module.def("set_num_threads", oarlock::set_num_threads, nb::arg("count"));
  oarlock::python::bind_devices(module);
  oarlock::python::bind_pattern(module);
  oarlock::python::bind_packed_weight(module);
  oarlock::python::bind_sparse(module);
  oarlock::python::bind_operators(module);
  oarlock::python::bind_frameworks(module);
}
