#include "generator.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace dnnlx {
namespace {

constexpr size_t MAX_CODE_BYTES = 2 << 20;
constexpr int CALLEE_SAVED[] = {Gpr::RBX, Gpr::R12, Gpr::R13, Gpr::R14, Gpr::R15};  // and rbp, in the System V ABI
constexpr uint32_t RESERVED_GPRS = 1 << Gpr::RAX | 1 << Gpr::RSP | 1 << Gpr::RBP | 1 << Gpr::RDI;

int take_lowest(uint32_t& free) {
    if (!free) throw Unsupported();
    const int index = __builtin_ctz(free);
    free &= free - 1;
    return index;
}

}  // namespace

Generator::Generator(Isa isa) : Generator(isa, std::unique_ptr<uint8_t[]>(new uint8_t[MAX_CODE_BYTES])) {}

// Code is position-independent and assembled in ordinary memory, so no page is ever writable and executable.
Generator::Generator(Isa isa, std::unique_ptr<uint8_t[]> buffer)
    : CodeGenerator(MAX_CODE_BYTES, buffer.get()),
      isa(isa),
      vector_bytes(isa >= AVX512 ? 64 : 32),
      buffer_(std::move(buffer)),
      allocation_{0xffff & ~RESERVED_GPRS, isa >= AVX512 ? 0xffffffff : 0xffff, 0} {
    setDefaultJmpNEAR(true);
    push(rbp);
    mov(rbp, rsp);
    for (const int index : CALLEE_SAVED) push(Gpr(index));
    sub(rsp, 0x7fffffff);
    frame_size_at_ = getSize() - 4;
    and_(rsp, -64);
}

Kernel Generator::finish() {
    rewrite(frame_size_at_, frame_peak_, 4);
    if (streamed) sfence();
    vzeroupper();
    int depth = 0;
    for (const int index : CALLEE_SAVED) mov(Gpr(index), ptr[rbp - 8 * ++depth]);
    leave();
    ret();
    while (getSize() % 64) int3();
    for (auto& [words, label] : constants_) {
        L(label);
        for (int i = 0; i < vector_bytes / 4; ++i) dd(words[i % words.size()]);
    }
    const size_t bytes = getSize();
    void* code = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (code == MAP_FAILED) return {};
    const std::shared_ptr<void> owner(code, [bytes](void* pages) { munmap(pages, bytes); });
    std::memcpy(code, getCode(), bytes);
    if (mprotect(code, bytes, PROT_READ | PROT_EXEC)) return {};
    return {reinterpret_cast<Kernel::Function>(code), code, bytes, owner};
}

Gpr Generator::gpr() { return Gpr(take_lowest(allocation_.free_gprs)); }

Reg Generator::reg() {
    return Reg(take_lowest(allocation_.free_regs), vector_bytes == 64 ? Reg::ZMM : Reg::YMM, 8 * vector_bytes);
}

RegExp Generator::local(int64_t bytes) {
    const int alignment = bytes >= 32 ? 64 : 8;
    const int start = (allocation_.frame_bytes + alignment - 1) / alignment * alignment;
    allocation_.frame_bytes = start + static_cast<int>(bytes);
    frame_peak_ = std::max(frame_peak_, allocation_.frame_bytes);
    return rsp + start;
}

Gpr Generator::fetch(const Xbyak::Operand& source) {
    const Gpr r = gpr();
    mov(r, source);
    return r;
}

Address Generator::constant(const std::vector<uint32_t>& words) { return ptr[rip + constants_[words]]; }

void Generator::advance(const Xbyak::Operand& target, int64_t amount) {
    if (amount != static_cast<int32_t>(amount)) {
        mov(spare, amount);
        add(target, spare);
    } else if (amount) {
        add(target, static_cast<uint32_t>(amount));
    }
}

void Generator::repeat(int64_t count, const std::function<void()>& body) {
    const Scope scope(*this);
    if (count == 1) body();
    if (count <= 1) return;
    const Gpr left = gpr();
    mov(left, count);
    const Label top = L();
    body();
    dec(left);
    jnz(top);
}

void Generator::repeat(const Gpr& count, const std::function<void()>& body) {
    const Scope scope(*this);
    Label done;
    test(count, count);
    jle(done);
    const Label top = L();
    body();
    dec(count);
    jnz(top);
    L(done);
}

void Generator::for_row_tiles(int64_t m, int most, RowRange inner, const std::function<void(int, int64_t)>& body) {
    const int64_t tiles = (m + most - 1) / most, taller_end = m % tiles * (m / tiles + 1);
    for (int64_t first = 0; first < m;) {
        const Scope scope(*this);
        const int64_t height = m / tiles + (first < taller_end), end = first < taller_end ? taller_end : m;
        const int64_t count = first < inner.first ? 0 : std::max<int64_t>(std::min(end, inner.end) - first, 0) / height;
        const Address left = variable();
        if (count > 1) mov(left, count);
        const Label top = L();
        body(static_cast<int>(height), count ? INNER : first);
        if (count > 1) dec(left), jnz(top);
        first += height * std::max<int64_t>(count, 1);
    }
}

void Generator::for_row_tiles(int64_t m, const Address& run_time_m, int most, const std::function<void(int)>& body) {
    if (m) return for_row_tiles(m, most, {0, m}, [&](int height, int64_t) { body(height); });
    const Scope scope(*this);
    const Address left = variable();
    const auto tile = [&](int height) {
        const Scope inner(*this);
        body(height);
    };
    Label choose, done;
    std::vector<Label> tiles(most + 1);
    mov(spare, run_time_m);
    mov(left, spare);
    jmp(choose);
    for (int height = 1; height <= most; ++height) {
        L(tiles[height]);
        tile(height);
        sub(left, height);
        if (height < most) jmp(choose);
    }
    L(choose);
    mov(spare, left);
    cmp(spare, 2 * most - 1);
    jge(tiles[most]);
    Label exact;
    cmp(spare, most);
    jle(exact);
    inc(spare);
    shr(spare, 1);
    L(exact);
    test(spare, spare);
    jle(done);
    for (int height = most; height > 0; --height) {
        cmp(spare, height);
        je(tiles[height]);
    }
    L(done);
}

}  // namespace dnnlx
