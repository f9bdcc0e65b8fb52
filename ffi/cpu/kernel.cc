// Compiled once per instruction set, which JAXFHE_ISA names.
#include "kernel.h"

#include "blind_rotation.h"
#include "limb_product.h"

namespace jaxfhe::JAXFHE_ISA {

extern const Kernel kKernel = {blind_rotate, in_phases, limb_product};

}  // namespace jaxfhe::JAXFHE_ISA
