"""One small scene, written in every format."""

import h5py
import numpy as np
import scipy.io

from tests.helpers import make_pixels, make_raster, write_mat73, write_tiff

VALUES = make_pixels()
MAP_INFO = "UTM, 1.000, 1.000, 500000.00, 4100000.0, 2.0, 2.0, 15, North, WGS-84, units=Meters, 0"


def write_envi(path, values):
    bands, lines, samples = values.shape
    code = {"int16": 2, "float32": 4}[values.dtype.name]
    path.with_suffix(".hdr").write_text(
        f"ENVI\n{samples = }\n{lines = }\n{bands = }\ndata type = {code}\n"
        f"map info = {{{MAP_INFO}}}\n"
    )
    path.write_bytes(values.tobytes())
    return path


def write_neon(path, values):
    with h5py.File(path, "w") as file:
        group = file.create_group("HARV/Reflectance")
        group.attrs["Band_Window_1_Nanometers"] = [1340, 1445]
        group.attrs["Band_Window_2_Nanometers"] = [1790, 1955]
        group["Metadata/Spectral_Data/Wavelength"] = [400, 1400, 1600, 1800, 2200]
        group["Metadata/Coordinate_System/Map_Info"] = MAP_INFO
        group["Metadata/Coordinate_System/EPSG Code"] = "32615"
        stored = np.moveaxis(values, 0, 2)
        dataset = group.create_dataset("Reflectance_Data", data=stored, compression="gzip")
        dataset.attrs.update(Scale_Factor=10_000.0, Data_Ignore_Value=-9999.0)
    return path


def write_netcdf(path, values, engine="h5netcdf"):
    make_raster(values).rio.write_grid_mapping().rename("radiance").to_netcdf(path, engine=engine)
    return path


def write_mat5(path, values):
    scipy.io.savemat(path, {"cube": np.moveaxis(values, 0, 2)}, do_compression=True)
    return path


WRITERS = {
    "strips.tif": write_tiff,
    "tiles.tif": lambda path, values: write_tiff(path, values, tiled=True, compress="lzw"),
    "envi.img": write_envi,
    "v5.mat": write_mat5,
    "v73.mat": lambda path, values: write_mat73(path, cube=np.moveaxis(values, 0, 2)),
    "neon.h5": write_neon,
    "hdf5.nc": write_netcdf,
    "classic.nc": lambda path, values: write_netcdf(path, values, "scipy"),
}
