// What every generator stands on: registers from an allocator, a stack frame, constants and loops.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "../generate.hpp"
#include "dnnlx/brgemm.hpp"
#include "xbyak/xbyak.h"

namespace dnnlx {

using Xbyak::Address;
using Xbyak::Label;
using Xbyak::RegExp;
using Gpr = Xbyak::Reg64;
using Reg = Xbyak::Ymm;  // a vector register of the target's full width, zmm included

// Thrown for a spec that generated code does not serve; the portable kernel then does.
struct Unsupported {};

class Generator : public Xbyak::CodeGenerator {
    struct Allocation {
        uint32_t free_gprs, free_regs;
        int frame_bytes;
    };

  public:
    using Type = dnnlx::Type;  // Xbyak has a private one of its own

    // Gives back the registers and stack memory that were taken during its life.
    class Scope {
      public:
        explicit Scope(Generator& g) : g_(g), saved_(g.allocation_) {}
        Scope(const Scope&) = delete;
        ~Scope() { g_.allocation_ = saved_; }

      private:
        Generator& g_;
        Allocation saved_;
    };

    const Isa isa;
    const int vector_bytes;
    const Gpr args = rdi;
    const Gpr spare = rax;  // never allocated: any helper may overwrite it

    explicit Generator(Isa isa);

    // Ends the function and moves it to executable memory. The kernel is empty if the system refuses.
    Kernel finish();

    Gpr gpr();
    Reg reg();
    void release(const Reg& r) { allocation_.free_regs |= 1u << r.getIdx(); }
    int free_gprs() const { return __builtin_popcount(allocation_.free_gprs); }
    int free_regs() const { return __builtin_popcount(allocation_.free_regs); }
    RegExp local(int64_t bytes);
    Address variable() { return qword[local(8)]; }

    // A register that holds the 64-bit value at `source`.
    Gpr fetch(const Xbyak::Operand& source);
    Address arg(size_t offset) const { return qword[args + offset]; }

    // A whole vector in read-only memory: `words` repeated.
    Address constant(const std::vector<uint32_t>& words);

    // Adds a constant of any size to a register or a variable.
    void advance(const Xbyak::Operand& target, int64_t amount);

    // Emits `body` once, to run `count` times. A register is counted down, and may hold 0.
    void repeat(int64_t count, const std::function<void()>& body);
    void repeat(const Gpr& count, const std::function<void()>& body);

    // Cuts m rows into tiles of at most `most`, the last two of nearly equal height, and emits `body(height)` for
    // each height that can occur. If m is 0, the count comes from `run_time_m`.
    void for_row_tiles(int64_t m, const Address& run_time_m, int most, const std::function<void(int)>& body);

    // As above for a fixed m, when tiles with rows outside `inner` differ: those get their first row, the rest INNER.
    static constexpr int64_t INNER = -1;
    void for_row_tiles(int64_t m, int most, RowRange inner, const std::function<void(int, int64_t)>& body);

    bool streamed = false;  // non-temporal stores need a fence at the end

  private:
    Generator(Isa isa, std::unique_ptr<uint8_t[]> buffer);

    std::unique_ptr<uint8_t[]> buffer_;
    Allocation allocation_;
    int frame_peak_ = 0;
    size_t frame_size_at_;
    std::map<std::vector<uint32_t>, Label> constants_;
};

// Runs a generator, whose constructor emits the kernel.
template <class FamilyGenerator, class Spec>
Kernel run_generator(Isa isa, const Spec& spec) {
    try {
        return FamilyGenerator(isa, spec).finish();
    } catch (const Unsupported&) {
        return {};
    } catch (const Xbyak::Error& error) {
        if (error != Xbyak::ERR_OFFSET_IS_TOO_BIG && error != Xbyak::ERR_CODE_IS_TOO_BIG) throw;
        return {};
    }
}

}  // namespace dnnlx
