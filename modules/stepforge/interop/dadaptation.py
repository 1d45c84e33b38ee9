"""dadaptation. Library entries build its classes, so only the defaults that differ from theirs are here."""

from stepforge.interop.library_class import LibraryClass

CLASSES = {
    "DAdaptAdaGrad": LibraryClass("DADAPT_ADA_GRAD", defaults={"eps": 1e-6}),
    "DAdaptLion": LibraryClass("DADAPT_LION", defaults={"beta2": 0.99}),
}
