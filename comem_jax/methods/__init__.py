"""The continual learning methods. A new one is a file here and a line in `METHODS`.

docs/extending.md has a worked example.
"""

from comem_jax.methods.base import Method
from comem_jax.methods.bounds import Finetune, Joint
from comem_jax.methods.comem.method import CoMem
from comem_jax.methods.rivals import cclip, er, ewc, gaussian, lwf, pair_distill, wise_ft, zscl
from comem_jax.methods.rivals.answers import cl_moe, quad, sgp, vqacl, zaf
from comem_jax.methods.rivals.classes import clap4clip, engine, gift, lada, mg_clip, proxy_fda, rail
from comem_jax.methods.rivals.retrieval import ctp, derpp, dkr, incclip, modx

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
    "dkr": dkr.DKR,
    "incclip": incclip.IncCLIP,
    "gift": gift.GIFT,
    "mg_clip": mg_clip.MGCLIP,
    "engine": engine.ENGINE,
    "proxy_fda": proxy_fda.ProxyFDA,
    "lada": lada.LADA,
    "clap4clip": clap4clip.CLAP4CLIP,
    "vqacl": vqacl.VQACL,
    "cl_moe": cl_moe.CLMoE,
    "sgp": sgp.SGP,
}
