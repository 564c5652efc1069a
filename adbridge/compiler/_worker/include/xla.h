// A launch as an XLA custom call. These are the parts of XLA's stable C interface for handlers
// (its FFI) that are used. Every structure there starts with its size and extensions. A test
// compares them with jaxlib's own header.
namespace xla {
struct Extension;
struct Header { size_t size; Extension* extensions; };
struct Version { Header header; int major, minor; };
struct Metadata { size_t size; Version version; unsigned traits; };
struct Extension { size_t size; int kind; Extension* next; Metadata* metadata; };
struct Failure { Header header; const char* message; int code; };
struct Api { Header header; Version version; void* internal; void* (*new_error)(Failure*); };
struct Buffer { Header header; int dtype; char* data; };
struct Buffers { Header header; long count; int* kinds; Buffer** items; };
struct Array { int dtype; size_t count; const void* data; };
struct Attributes { Header header; long count; int* kinds; void* names; Array** items; };
struct Frame {
  Header header;
  const Api* api;
  void* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};
constexpr int MAJOR = 0, MINOR = 3, ASKS_FOR_METADATA = 1, INVALID_ARGUMENT = 3, RESOURCE_EXHAUSTED = 8;
}  // namespace xla

// The call's one attribute is its descriptor, whose buffers are the arguments and then the results.
extern "C" __attribute__((used)) void* adbridge_handle(xla::Frame* frame, Kernel* kernel) {
  auto* question = frame->header.extensions;
  if (question && question->kind == xla::ASKS_FOR_METADATA) {
    question->metadata->version = {{sizeof(xla::Version)}, xla::MAJOR, xla::MINOR};
    question->metadata->traits = 0;
    return nullptr;
  }
  const long given = frame->arguments.count, count = given + frame->results.count;
  char* buffers[count];
  for (long i = 0; i < count; i++)
    buffers[i] = (i < given ? frame->arguments.items[i] : frame->results.items[i - given])->data;
  const auto* descriptor = (const Descriptor*)frame->attributes.items[0]->data;
  for (long i = 0; i < descriptor->count; i++)
    if (const Entry& entry = descriptor->entries[i];
        entry.origin == BUFFER && entry.value >= given && descriptor->can_repeat)  // else it is not new
      prefer_huge_pages(buffers[entry.value], entry.bytes);
  const char* message = nullptr;
  if (adbridge_launch(kernel, descriptor, buffers, &message)) return nullptr;
  xla::Failure failure{{sizeof failure}, "adbridge: a kernel's launch ran out of memory. Use smaller "
                       "arrays, or shorter loops: a pullback stores the values of every iteration.",
                       xla::RESOURCE_EXHAUSTED};
  if (message) failure.message = message, failure.code = xla::INVALID_ARGUMENT;
  return frame->api->new_error(&failure);
}
