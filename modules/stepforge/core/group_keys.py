"""The keys of a parameter group that are no settings, and that `checkpoint/newer_keys.py` saves."""

CONFIGURED = "stepforge_configured"  # the settings that a trainer's config gave the group
PEAK = "stepforge_peak_lr"  # for `warmup_only`: the highest rate so far, and the rate before any schedule
ADAM_SHARE = "stepforge_adam_share"  # in a Muon group: AdamW's rate as a fraction of the group's
BY_SAVER = "stepforge_by_saver"  # only in a checkpoint: its eval mode is `save_averages`' doing, so a load ends it
