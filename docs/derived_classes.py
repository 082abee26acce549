"""Gives the reference the classes that adapters derive at run time, which no source file names."""

import griffe

WRITTEN_AS = {
    "lightning.UniformityMonitor": "lightning._Monitor",
    "transformers.UniformityTrainer": "transformers._Regularized",
    "sentence_transformers.UniformityTrainer": "sentence_transformers._Regularized",
    "sentence_transformers.UniformizerModule": "_uniformizer_module._HoldsUniformizer",
}


class DerivedClasses(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        adapters = pkg["adapters"]
        for public, private in WRITTEN_AS.items():
            written = adapters[private]
            del adapters[private]  # or the page would show it under both names
            written.name = public.rpartition(".")[2]
            adapters.set_member(public, written)
