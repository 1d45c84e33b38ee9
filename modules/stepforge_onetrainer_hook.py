"""Keeps the `.pth` line of earlier releases working. That line imports this module."""

import stepforge_hook

stepforge_hook.attach("onetrainer")
finder = stepforge_hook.finders["onetrainer"]
