# Builds the CUDA library's unchanged source with the host compiler, against the emulator.
# Run from the repository's root.
OUT := build/emulator
$(shell python3 -S cmake/write_views.py $(OUT)/views)
COMPILE := $(CMAKE_CXX_COMPILER_LAUNCHER) $(CXX) -std=c++20 -fPIC -fvisibility=hidden -MMD -MP \
	-Wall -Wextra -Werror -Wno-unknown-pragmas -Itests/emulator/include -Ixla_ffi -I$(OUT)/views \
	-DJO_CUDA_BACKEND -DJO_EMULATED -include emulator.h
# Checks as calls, and none on the stack, halve the build time. `bounds` covers local arrays.
SANITIZE := -fsanitize=address,undefined -fno-sanitize=null,vptr,pointer-overflow,object-size \
	-fno-sanitize-recover=all --param=asan-stack=0 -fno-sanitize-address-use-after-scope \
	--param=asan-instrumentation-with-call-threshold=0

# See counts.cc.
COUNTED := $(foreach size,1 2 4 8 16 N,-Wl,--wrap=__asan_load$(size),--wrap=__asan_store$(size))

objects = $(patsubst %,$(OUT)/%.o,$(1))
RUNTIME := $(call objects,$(wildcard tests/emulator/*.cc xla_ffi/runtime/*.cc xla_ffi/runtime/cuda/*.cu))
KERNELS := $(call objects,$(sort $(shell find xla_ffi/kernels -name '*_cuda.cu')))

all: $(OUT)/libjagged_emulated.so $(OUT)/planted

$(OUT)/libjagged_emulated.so: $(RUNTIME) $(KERNELS)
	$(CXX) -shared $(SANITIZE) $(COUNTED) -Wl,--no-undefined -Wl,-Bsymbolic $^ -o $@

$(OUT)/planted: $(RUNTIME) $(call objects,tests/emulator/planted.cu)
	$(CXX) $(SANITIZE) $(COUNTED) $^ -o $@

# XLA is the folder of its headers.
$(OUT)/libxla_host.so: tests/emulator/attach/xla_host.cc
	$(COMPILE) -isystem $(XLA) -shared $< -o $@

$(OUT)/%.cu.o: %.cu tests/emulator/emulator.mk
	@mkdir -p $(@D)
	$(COMPILE) -O1 -g1 -fno-strict-aliasing -Wno-maybe-uninitialized $(SANITIZE) \
		-DJO_CUDA_ARCHS='""' -DJO_SWEEP_BLOCKS=12 -DJO_ATTENTION_BLOCKS=8 -x c++ -c $< -o $@

$(OUT)/%.cc.o: %.cc tests/emulator/emulator.mk
	@mkdir -p $(@D)
	$(COMPILE) -O2 -fcf-protection=none -c $< -o $@

-include $(RUNTIME:.o=.d) $(KERNELS:.o=.d) $(OUT)/tests/emulator/planted.cu.d
