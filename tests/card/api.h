#pragma GCC diagnostic ignored "-Wattributes"
// Each function gets its C name through `asm`, so that it need not repeat the header's exact parameter types.
#define API(name, ...) extern "C" int standin_##name(__VA_ARGS__) asm(#name); int standin_##name(__VA_ARGS__)
