"""Attaches OneTrainer for the `.pth` files that earlier releases wrote, which import this module."""

import stepforge_hook

stepforge_hook.attach("onetrainer")
finder = stepforge_hook.finders["onetrainer"]  # the line that `enable --all` wrote sets `finder.takes_all`
