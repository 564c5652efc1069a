// The parts of XLA's stable C interface for handlers (its FFI) that are used. Every structure there
// starts with its size and extensions. A test compares them with jaxlib's own header.
namespace xla {
struct Extension;
struct Header { size_t size; Extension* extensions; };
struct Version { Header header; int major, minor; };
struct Metadata { size_t size; Version version; unsigned traits; };
struct Extension { size_t size; int kind; Extension* next; Metadata* metadata; };
struct Failure { Header header; const char* message; int code; };
struct StreamQuestion { Header header; void *context, *stream; };
struct Api {
  Header header;
  Version version;
  void* internal;
  void* (*new_error)(Failure*);
  void* unused[3];
  void* (*get_stream)(StreamQuestion*);
};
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

// When a handler is registered, XLA calls it with a question in place of buffers.
inline bool describes_itself(Frame* frame) {
  Extension* question = frame->header.extensions;
  if (!question || question->kind != ASKS_FOR_METADATA) return false;
  question->metadata->version = {{sizeof(Version)}, MAJOR, MINOR};
  question->metadata->traits = 0;
  return true;
}
}  // namespace xla
