// In Python this library uses the system's C++ runtime, which manylinux_2_28 lets be GCC 8's.
// Torch's headers call one function that came later, so the library holds its own copy.
#include <sstream>

template std::string std::stringbuf::str() const&;
