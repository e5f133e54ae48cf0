// Joins a family's generator and its portable kernel behind make_kernel.
#pragma once

#include "dnnlx/kernel.hpp"

namespace dnnlx {

// Defined by each family's generator, which is built on x86-64 only. Gives an empty kernel if it cannot serve.
template <class Spec>
Kernel generate(Isa isa, const Spec& spec);

template <class Spec, class Args>
Kernel generated_or_portable([[maybe_unused]] Isa isa, const Spec& spec, void (*portable)(const Args&, const Spec&)) {
#if defined(__x86_64__)
    if (Kernel kernel = isa == PORTABLE ? Kernel() : generate(isa, spec); kernel.function) return kernel;
#endif
    using Bound = std::pair<decltype(portable), Spec>;
    const auto bound = std::make_shared<Bound>(portable, spec);
    const auto function = [](const void* args, const void* context) {
        const auto& [run, described] = *static_cast<const Bound*>(context);
        run(*static_cast<const Args*>(args), described);
    };
    return {function, bound.get(), 0, bound};
}

}  // namespace dnnlx
