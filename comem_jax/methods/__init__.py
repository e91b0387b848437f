"""The continual learning methods. A new one is a file here and a line in `METHODS`.

docs/extending.md has a worked example.
"""

from comem_jax.methods.base import Method
from comem_jax.methods.bounds import Finetune, Joint
from comem_jax.methods.comem.method import CoMem
from comem_jax.methods.rivals import (
    cclip,
    ctp,
    derpp,
    er,
    ewc,
    gaussian,
    lwf,
    modx,
    pair_distill,
    quad,
    rail,
    wise_ft,
    zaf,
    zscl,
)

METHODS: dict[str, type[Method]] = {
    "comem": CoMem,
    "finetune": Finetune,
    "joint": Joint,
    "lwf": lwf.LwF,
    "ewc": ewc.EWC,
    "er": er.ER,
    "derpp": derpp.DERpp,
    "wise_ft": wise_ft.WiseFT,
    "modx": modx.ModX,
    "zscl": zscl.ZSCL,
    "ctp": ctp.CTP,
    "cclip": cclip.CClip,
    "pair_distill": pair_distill.PairDistill,
    "gaussian": gaussian.Gaussian,
    "zaf": zaf.ZAF,
    "quad": quad.QUAD,
    "rail": rail.RAIL,
}
