# Wheels that the tests read but no environment may hold: torch_npu breaks `import torch` on a
# host without CANN, vLLM 0.23 is the release that 310P users run, and the Gluon kernels must
# compile under the Triton releases beside vLLM's own.
WHEELS := .cache/wheels

.PHONY: wheels
wheels: $(WHEELS)/vllm-0.23.0/.unpacked $(WHEELS)/torch_npu-2.14.0/.unpacked
wheels: $(WHEELS)/triton-3.6.0/.unpacked $(WHEELS)/triton-3.9.0/.unpacked

# The one dependency of that release which the newer one dropped.
$(WHEELS)/vllm-0.23.0/.unpacked: ALSO := gguf

$(WHEELS)/%/.unpacked: | .venv-vllm/.ready
	$(UV) pip install --quiet --python .venv-vllm --no-deps --target $(@D) $(subst -,==,$*) $(ALSO)
	touch $@
