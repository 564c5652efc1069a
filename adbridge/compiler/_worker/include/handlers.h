// Two handlers for XLA whose calls carry their own code: one for GPUs, and one for the CPU's
// exported programs. Exported programs are stored, so these tables never change within a format.
// _runtime/custom_calls.py writes them.
namespace {
constexpr long FORMAT = 1;

// The functions of the CUDA driver that are used. A test compares them with NVIDIA's header.
struct Driver {
  int (*cuStreamGetCtx)(void* stream, void** context);
  int (*cuCtxPushCurrent_v2)(void* context);
  int (*cuCtxPopCurrent_v2)(void** context);
  int (*cuModuleLoadData)(void** module, const void* image);
  int (*cuModuleGetFunction)(void** function, void* module, const char* name);
  int (*cuFuncSetAttribute)(void* function, int attribute, int value);
  int (*cuLaunchKernel)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned shared, void* stream, void** parameters, void** extra);
  int (*cuLaunchCooperativeKernel)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned,
                                   unsigned, unsigned shared, void* stream, void** parameters);
  int (*cuMemsetD8Async)(size_t to, unsigned char value, size_t bytes, void* stream);
  int (*cuMemcpyDtoDAsync_v2)(size_t to, size_t from, size_t bytes, void* stream);
  int (*cuStreamSynchronize)(void* stream);
  int (*cuGetErrorString)(int error, const char** text);
} driver;
constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;

enum Kind : long { END, ZERO, COPY, LAUNCH, COOPERATIVE_LAUNCH };

// Places count words from the start of the table.
struct Step {
  long kind, words, addresses, parameters, image_key, image_place, name_place, grid[3], block[3], shared;
  // The words of its arguments. Then pairs: such a word, and the buffer whose address it gains.
  // Then the word at which each parameter starts.
  long rest[];
};

struct Table {
  long format, key, owner_place, buffers, depth, choices;
  // The sizes of the examples' axes; for each axis, each buffer's stride; and the place of each
  // choice's first step. All choices compute the same.
  long rest[];
};

// What is remembered under a key: a kernel in one context, a table's fastest choice, or a handler.
struct Known { Known* next; long key; void* context; void* value; long shared; };
Known* known[1 << 10];
Mutex remembering;

Known* recall(long key, void* context) {
  Known* found = __atomic_load_n(known + key % (sizeof known / sizeof *known), __ATOMIC_ACQUIRE);
  while (found && (found->key != key || found->context != context)) found = found->next;
  return found;
}

// The caller holds the mutex.
Known* remember(long key, void* context, void* value) {
  Known **first = known + key % (sizeof known / sizeof *known), *made = (Known*)aligned_alloc(64, 64);
  if (made) *made = {*first, key, context, value}, __atomic_store_n(first, made, __ATOMIC_RELEASE);
  return made;
}

constexpr int OUT_OF_MEMORY = 2;

// Each function gives the driver's error, or 0.
struct Call {
  const Table& table;
  char* const* buffers;
  void *stream, *context;

  const long* at(long place) const { return (const long*)&table + place; }

  int find(const Step& step, void*& function) const {
    Known* found = recall(step.image_key, context);
    int error = 0;
    if (!found || __atomic_load_n(&found->shared, __ATOMIC_ACQUIRE) < step.shared) {
      remembering.lock();
      if (void* module; !(found = recall(step.image_key, context))) {
        error = driver.cuModuleLoadData(&module, at(step.image_place));
        error = error ?: driver.cuModuleGetFunction(&function, module, (const char*)at(step.name_place));
        error = error ?: (found = remember(step.image_key, context, function)) ? 0 : OUT_OF_MEMORY;
      }
      if (!error && found->shared < step.shared) {
        error = driver.cuFuncSetAttribute(found->value, MAX_DYNAMIC_SHARED_SIZE_BYTES, step.shared);
        if (!error) __atomic_store_n(&found->shared, step.shared, __ATOMIC_RELEASE);
      }
      remembering.unlock();
    }
    if (!error) function = found->value;
    return error;
  }

  int take(const Step& step, char* const* own) const {
    size_t words[step.words + 1];
    __builtin_memcpy(words, step.rest, step.words * sizeof *words);
    const long *pairs = step.rest + step.words, *starts = pairs + 2 * step.addresses;
    for (long i = 0; i < step.addresses; i++) words[pairs[2 * i]] += (size_t)own[pairs[2 * i + 1]];
    if (step.kind == ZERO) return driver.cuMemsetD8Async(words[0], 0, words[1], stream);
    if (step.kind == COPY) return driver.cuMemcpyDtoDAsync_v2(words[0], words[1], words[2], stream);
    void *function, *parameters[step.parameters + 1];
    for (long i = 0; i < step.parameters; i++) parameters[i] = words + starts[i];
    if (const int error = find(step, function)) return error;
    const long *g = step.grid, *b = step.block;
    if (step.kind == COOPERATIVE_LAUNCH)
      return driver.cuLaunchCooperativeKernel(function, g[0], g[1], g[2], b[0], b[1], b[2], step.shared, stream, parameters);
    return driver.cuLaunchKernel(function, g[0], g[1], g[2], b[0], b[1], b[2], step.shared, stream, parameters, nullptr);
  }

  // The examples take turns, so they share the scratch.
  int run(long choice, long examples) const {
    const long *sizes = table.rest, *strides = sizes + table.depth, *choices = strides + table.depth * table.buffers;
    char* own[table.buffers];
    for (long example = 0; example < examples; example++) {
      __builtin_memcpy(own, buffers, sizeof own);
      for (long axis = table.depth, left = example; axis--; left /= sizes[axis])
        for (long i = 0; i < table.buffers; i++) own[i] += left % sizes[axis] * strides[axis * table.buffers + i];
      for (auto* step = (const Step*)at(choices[choice]); step->kind != END;
           step = (const Step*)(step->rest + step->words + 2 * step->addresses + step->parameters))
        if (const int error = take(*step, own)) return error;
    }
    return 0;
  }

  // As _runtime/tuning.py does. Only the first call waits for the device.
  int choose(long& best) const {
    if (const Known* found = recall(table.key, context)) return best = (long)found->value, 0;
    long least = 0;
    for (long choice = 0; choice < table.choices; choice++) {
      int error = run(choice, 1) ?: driver.cuStreamSynchronize(stream);
      const long began = nanoseconds();
      for (int i = 0; i < ADBRIDGE_TIMED_RUNS; i++) error = error ?: run(choice, 1);
      if ((error = error ?: driver.cuStreamSynchronize(stream))) return error;
      if (const long took = nanoseconds() - began; !choice || took < least) least = took, best = choice;
    }
    remembering.lock(), remember(table.key, context, (void*)best), remembering.unlock();
    return 0;
  }
};

void* fail(const xla::Frame* frame, const char* owner, const char* problem, const char* detail = "") {
  char text[1024], *end = text;
  const char* const parts[] = {owner, ": ", problem, detail};
  for (const char* part : parts)
    while (*part && end < text + sizeof text - 1) *end++ = *part++;
  *end = 0;
  xla::Failure failure{{sizeof failure}, text, xla::INVALID_ARGUMENT};
  return frame->api->new_error(&failure);
}

constexpr const char* TOO_NEW = "this program was exported by a later release. Upgrade adbridge.";
void* (*load)(const long* program, size_t words, const char** message);
}  // namespace

extern "C" __attribute__((used)) void adbridge_use(const Driver* functions, decltype(load) loader) {
  driver = *functions, load = loader;
}

// The buffers are the arguments and the results. The last of those is scratch.
extern "C" __attribute__((used)) void* adbridge_on_gpu(xla::Frame* frame) {
  if (xla::describes_itself(frame)) return nullptr;
  const auto& table = *(const Table*)frame->attributes.items[0]->data;
  if (table.format != FORMAT) return fail(frame, "adbridge", TOO_NEW);
  const char* owner = (const char*)((const long*)&table + table.owner_place);
  if (!driver.cuLaunchKernel) return fail(frame, owner, "the CUDA driver, libcuda.so.1, cannot be loaded.");
  const long given = frame->arguments.count, count = given + frame->results.count;
  char* buffers[count + table.buffers];
  for (long i = 0; i < count; i++)
    buffers[i] = (i < given ? frame->arguments.items[i] : frame->results.items[i - given])->data;
  buffers[table.buffers - 1] = buffers[count - 1];
  xla::StreamQuestion question{{sizeof question}, frame->context};
  if (void* failure = frame->api->get_stream(&question)) return failure;
  Call call{table, buffers, question.stream};
  long choice = 0, examples = 1;
  for (long axis = 0; axis < table.depth; axis++) examples *= table.rest[axis];
  int error = driver.cuStreamGetCtx(call.stream, &call.context) ?: driver.cuCtxPushCurrent_v2(call.context);
  if (!error) {
    error = (table.choices > 1 && examples ? call.choose(choice) : 0) ?: call.run(choice, examples);
    driver.cuCtxPopCurrent_v2(&call.context);
  }
  if (!error) return nullptr;
  const char* reason = nullptr;
  driver.cuGetErrorString(error, &reason);
  return fail(frame, owner, "the GPU refused its launch: ", reason ?: "an unknown error");
}

// The second attribute has the machine code of a kernel and of its launcher. Python loads that once,
// and gives the kernel's own handler, which reads the first.
extern "C" __attribute__((used)) void* adbridge_on_cpu(xla::Frame* frame) {
  if (xla::describes_itself(frame)) return nullptr;
  const xla::Array& attribute = *frame->attributes.items[1];
  const long* program = (const long*)attribute.data;
  if (program[0] != FORMAT) return fail(frame, "adbridge", TOO_NEW);
  const Known* found = recall(program[1], nullptr);
  const char* message = "";
  void* handler = found ? found->value : load(program, attribute.count, &message);
  if (!handler) return fail(frame, "adbridge", message);
  if (!found) remembering.lock(), remember(program[1], nullptr, handler), remembering.unlock();
  return ((void* (*)(xla::Frame*))handler)(frame);
}
