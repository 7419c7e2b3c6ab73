"""Triton's interpreter, without two steps that change no result and take half of its time."""

from dataclasses import replace


def skip_idle_work():
    """Call it with TRITON_INTERPRET set, which Triton reads when first imported."""
    from triton.runtime import interpreter

    # It computes each integer operation again in 64 bits, for an assertion that only `debug` keeps.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language at every call of a device function, though a launch leaves it patched.
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched = set()

    def patch_once_a_module(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    def launch_anew(executor, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once_a_module, launch_anew
