"""The servers that ctrserve is compared with. They import nothing from ctrserve."""
