// The launcher as a built-in function of Python, by its stable ABI. A call through ctypes would take
// longer than a small kernel.
struct PyObject;
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* args, long count);
  int flags;
  const char* doc;
};

extern "C" {
void* PyLong_AsVoidPtr(PyObject*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
int PyErr_CheckSignals();
PyObject* PyBool_FromLong(long);
PyObject* PyObject_CallNoArgs(PyObject*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
}

static bool run_signal_handlers(void* thread) {
  __atomic_fetch_add(&handling, 1, __ATOMIC_RELAXED);
  PyEval_RestoreThread(thread);
  const bool has_raised = PyErr_CheckSignals();
  PyEval_SaveThread();
  __atomic_fetch_sub(&handling, 1, __ATOMIC_RELAXED);
  return has_raised;
}

// The arguments are addresses: of the kernel, the descriptor and each buffer. Other Python threads
// run meanwhile.
static PyObject* launch_from_python(PyObject* on_failure, PyObject* const* args, long count) {
  char* addresses[count];
  for (long i = 0; i < count; i++) addresses[i] = (char*)PyLong_AsVoidPtr(args[i]);
  void* const thread = PyEval_SaveThread();
  Interrupts interrupts{run_signal_handlers, thread, pthread_self()};
  const char* message;  // `on_failure` has the exception itself
  const bool is_done = adbridge_launch((Kernel*)addresses[0], (Descriptor*)addresses[1], addresses + 2, &message, &interrupts);
  PyEval_RestoreThread(thread);
  if (interrupts.is_raised) return nullptr;
  return is_done ? PyBool_FromLong(true) : PyObject_CallNoArgs(on_failure);
}

extern "C" __attribute__((used)) PyObject* adbridge_python_launcher(PyObject* on_failure) {
  constexpr int METH_FASTCALL = 0x80;
  static PyMethodDef method{"launch", launch_from_python, METH_FASTCALL};
  return PyCFunction_NewEx(&method, on_failure, nullptr);
}
