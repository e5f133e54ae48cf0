// brgemm on AMX tiles.
#pragma once

#include "dnnlx/brgemm.hpp"

namespace dnnlx {

// Gives an empty kernel for a spec that tiles cannot serve, or that vectors serve as fast.
Kernel generate_on_tiles(const BrgemmSpec& spec);

}  // namespace dnnlx
