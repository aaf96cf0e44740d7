#include "python/gil.h"

#include <chrono>
#include <thread>

namespace oarlock::python {

namespace nb = nanobind;

namespace {

// The only one on which Python runs signal handlers.
unsigned long main_thread = 0;

void take_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // Before 3.14, an interpreter that is exiting ends a daemon thread here by unwinding it,
    // which would abort the process. Later ones park the thread, and so do we.
    while (true) {
      std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }
}

/// Null if the module is not imported, or has not got as far as defining it.
nb::handle find_global(PyObject* module_name, PyObject* name) {
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), module_name);
  if (module == nullptr || !PyModule_Check(module)) return {};
  return PyDict_GetItem(PyModule_GetDict(module), name);
}

}  // namespace

void find_main_thread() {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
}

std::optional<int> loader_threads() {
  // Every call asks, so this reads what get_worker_info() returns, and runs no Python.
  static PyObject* const kModule = PyUnicode_InternFromString("torch.utils.data._utils.worker");
  static PyObject* const kInfo = PyUnicode_InternFromString("_worker_info");
  const nb::handle info = find_global(kModule, kInfo);
  if (!info || info.is_none()) return std::nullopt;
  return nb::cast<int>(nb::module_::import_("torch").attr("get_num_threads")());
}

ReleasedGil::ReleasedGil()
    : interrupts_(PyThread_get_thread_ident() == main_thread ? static_cast<Interrupts*>(this)
                                                             : nullptr) {
  if (const std::optional<int> most = loader_threads()) {
    executor_.emplace(&fewer_threads_.emplace(*most));
  }
  state_ = PyEval_SaveThread();
}

ReleasedGil::~ReleasedGil() {
  take_gil(state_);
}

bool ReleasedGil::ask_host() {
  take_gil(state_);
  const bool has_raised = PyErr_CheckSignals() != 0;
  state_ = PyEval_SaveThread();
  return has_raised;
}

}  // namespace oarlock::python
