"""The well-known optimizers on our core, each against the package that it follows."""

import lion_pytorch
import muon
import prodigyopt
import pytest
import pytorch_optimizer
import torch
import transformers

import stepforge
from support import SHAPES, clones, flat, gap, make_params, run, through_file
from variants import mostly_eager

STEPS = 25
RATE = 3e-3


def keller(params, lr, momentum=0.95, weight_decay=0.0, adam_betas=(0.9, 0.95), adam_weight_decay=0.0):
    matrices, vectors = ([p for p in params if (p.dim() > 1) == wanted] for wanted in (True, False))
    optimizer = muon.SingleDeviceMuonWithAuxAdam(
        [
            dict(params=matrices, use_muon=True, lr=lr, momentum=momentum, weight_decay=weight_decay),
            dict(params=vectors, use_muon=False, lr=lr, betas=adam_betas, weight_decay=adam_weight_decay),
        ]
    )
    return optimizer


def adafactor(params, lr, eps=1e-30, eps2=1e-3, relative_step=False, scale_parameter=False, **rest):
    rate = None if relative_step else lr
    switches = dict(relative_step=relative_step, scale_parameter=scale_parameter)
    return transformers.Adafactor(params, rate, eps=(eps, eps2), **switches, **rest)


def renamed(cls, three_betas=None, **names):
    def build(params, **options):
        if three_betas:
            options["betas"] = (*options.get("betas", three_betas[:2]), options.pop("beta3", three_betas[2]))
        return cls(params, **{names.get(key, key): value for key, value in options.items()})

    return build


ADAM = [
    {},
    dict(weight_decay=0.3),
    dict(amsgrad=True, betas=(0.8, 0.5)),
    dict(maximize=True, weight_decay=0.3, eps=0.1),
]
LION = [{}, dict(weight_decay=0.3, betas=(0.7, 0.9))]
MARS = [
    {},
    dict(optimize_1d=True, cautious=True, mars_gamma=0.2),
    dict(weight_decay=0.3, lr_1d=1e-3, betas_1d=(0.5, 0.6)),
]
SHORT = dict(max_precondition_dim=16)
REFERENCES = [
    ("Adam", torch.optim.Adam, ADAM),
    ("AdamW", torch.optim.AdamW, ADAM),
    ("Lion", lion_pytorch.Lion, LION),
    (
        "Lion",
        pytorch_optimizer.Lion,
        [dict(use_gc=True), dict(adanorm=True, adanorm_r=0.6), dict(cautious=True, weight_decay=0.3)],
    ),
    (
        "Prodigy",
        prodigyopt.Prodigy,
        [
            dict(lr=1.0, d0=1e-4, **options)
            for options in (
                {},
                dict(use_bias_correction=True, weight_decay=0.3, slice_p=11),
                dict(decouple=False, weight_decay=0.3, beta3=0.9),
                dict(safeguard_warmup=True, use_bias_correction=True, d_coef=0.5, growth_rate=1.2),
            )
        ],
    ),
    (
        "Adafactor",
        adafactor,
        [
            {},
            dict(beta1=0.9, weight_decay=0.3, clip_threshold=0.5, decay_rate=-0.5, eps=1e-3),
            dict(scale_parameter=True, eps2=0.1, weight_decay=0.3, beta1=0.5),
            dict(relative_step=True, scale_parameter=True),
            dict(relative_step=True, warmup_init=True),
        ],
    ),
    (
        "CAME",
        renamed(pytorch_optimizer.CAME, (0.9, 0.999, 0.9999), eps="eps1"),
        [dict(lr=1e-4), dict(betas=(0.8, 0.9), beta3=0.7, weight_decay=0.3, eps=1e-3, eps2=1e-2, clip_threshold=0.5)],
    ),
    ("Muon", keller, [{}, dict(momentum=0.6, weight_decay=0.3, adam_betas=(0.5, 0.6), adam_weight_decay=0.2)]),
    (
        "AdEMAMix",
        renamed(pytorch_optimizer.AdEMAMix, (0.9, 0.999, 0.9999), decoupled_decay="weight_decouple"),
        [
            dict(weight_decay=0.3, decoupled_decay=decoupled, **options)
            for decoupled in (True, False)
            for options in ({}, dict(cautious=True, beta3=0.9, alpha=2.0, eps=0.1))
        ],
    ),
    (
        "MARS",
        renamed(pytorch_optimizer.MARS, mars_gamma="gamma"),
        [dict(mars_type=kind, **options) for kind in ("adamw", "lion", "shampoo") for options in MARS],
    ),
    (
        "SOAP",
        renamed(pytorch_optimizer.SOAP, use_bias_correction="correct_bias"),
        [
            SHORT,
            dict(**SHORT, shampoo_beta=0.6, precondition_frequency=3, weight_decay=3.0, betas=(0.8, 0.9)),
            dict(**SHORT, use_bias_correction=False, normalize_gradient=True, eps=0.01),
        ],
    ),
]


@mostly_eager(
    "name reference options",
    [(name, reference, options) for name, reference, table in REFERENCES for options in table],
    one_in=3,
    ids=lambda value: ",".join(value) if isinstance(value, dict) else value if isinstance(value, str) else "",
)
def test_it_follows_its_reference(name, reference, options, compiles):
    shapes = [*SHAPES, (5, 4, 6)] if name in ("Adafactor", "CAME") else SHAPES
    shapes = [shape for shape in shapes if len(shape) < 4] if name == "Muon" else shapes  # it cannot step those
    options, ours, theirs = {"lr": RATE, **options}, make_params(shapes), make_params(shapes)
    groups = ours
    if name == "Muon":  # AdamW is given its rate, as in the reference
        groups = [dict(params=[p for p in ours if (p.dim() > 1) == wanted], lr=RATE) for wanted in (True, False)]
    run(getattr(stepforge, name)(groups, compiled_optimizer=compiles, **options), ours, STEPS)
    run(reference(theirs, **options), theirs, STEPS)
    orthogonalises = name == "Muon" or options.get("mars_type") == "shampoo"
    for one, other, start in zip(ours, theirs, make_params(shapes), strict=True):
        assert gap([one], [other], [start]) < (0.03 if orthogonalises and one.dim() > 1 else 2e-3)


def test_muon_on_a_convolution_takes_the_references_update():
    ours, theirs = make_params([(40, 2, 3, 3)]), make_params([(40, 2, 3, 3)])
    (param,), momentum = theirs, torch.zeros(40, 2, 3, 3)
    run(
        None,
        theirs,
        STEPS,
        take_step=lambda _: param.data.sub_(muon.muon_update(param.grad, momentum).view_as(param), alpha=RATE),
    )
    assert gap(run(stepforge.Muon(ours, lr=RATE), ours, STEPS), theirs) < 0.03


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((12, 12), {}),
        ((4, 3, 4, 3), dict(merge_dims=True, max_precondition_dim=12)),
        ((2,), dict(precondition_1d=True)),
    ],
)
def test_soap_with_a_basis_on_every_dimension(shape, options):
    ours, theirs = make_params([shape], torch.float64), make_params([shape], torch.float64)
    run(stepforge.SOAP(ours, **options), ours, STEPS)
    assert gap(ours, run(pytorch_optimizer.SOAP(theirs, **options), theirs, STEPS)) < 1e-3


def test_soap_merges_a_small_tensor_into_one_dimension():
    merged, vector = make_params([(2, 3)]), make_params([(6, 1)])
    run(stepforge.SOAP(merged, merge_dims=True), merged, STEPS)
    run(stepforge.SOAP(vector), vector, STEPS)
    assert torch.equal(flat(merged), flat(vector))


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_torchs_checkpoint_continues(name):
    theirs = make_params()
    reference = getattr(torch.optim, name)(theirs, weight_decay=0.2, amsgrad=True)
    run(reference, theirs, 4)
    ours, start = clones(theirs), clones(theirs)
    optimizer = getattr(stepforge, name)(ours)
    optimizer.load_state_dict(through_file(reference.state_dict()))
    assert gap(run(optimizer, ours, 4, 4), run(reference, theirs, 4, 4), start) < 1e-4


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch's Adam saves its kind of decay since 2.7")
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_torchs_checkpoint_with_the_other_kind_of_decay_is_refused(name):
    reference = getattr(torch.optim, name)(ours := make_params(), weight_decay=0.2, amsgrad=True)
    run(reference, ours, 4)
    with pytest.raises(stepforge.StateError, match="coupled"):
        getattr(stepforge, "AdamW" if name == "Adam" else "Adam")(ours).load_state_dict(reference.state_dict())
