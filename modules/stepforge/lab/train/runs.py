from stepforge.lab.runs import RunFolder as RunFolder, claimed as claimed, find_run as find_run, new_run as new_run
