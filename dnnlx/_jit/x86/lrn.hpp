// What normalization's three generators share.
#pragma once

#include "dnnlx/lrn.hpp"
#include "vec.hpp"

namespace dnnlx {

// Prefetches the share of LrnSpec::ahead that goes with so many vectors.
void fetch_ahead(Generator& g, const LrnSpec& s, double vectors);

Kernel generate_windows(Isa isa, const LrnSpec& spec);
Kernel generate_pipelined(Isa isa, const LrnSpec& spec);
Kernel generate_doubling(Isa isa, const LrnSpec& spec);

}  // namespace dnnlx
