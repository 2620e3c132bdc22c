"""Writers of the formats that instruments use, as little of each as its established reader needs."""

import itertools
import json
import struct

import h5py
import imagecodecs
import numpy as np
import tifffile


def write_micromanager(path, data, *, pixel=0.65, z_step=0, positions=None, names=None):
    """`data` is uint16 (position, time, z, channel, y, x), of which the file gets the `positions`, by default all."""
    counts, (rows, columns) = data.shape[:4], data.shape[4:]
    summary = dict(zip(("Positions", "Frames", "Slices", "Channels"), counts, strict=True))
    summary |= {"MicroManagerVersion": "2.0.0", "PixelSize_um": pixel, "z-step_um": z_step, "ChNames": names}
    header = json.dumps(summary).encode()
    content = bytearray(40) + header

    def append(part):
        content.extend(bytes(len(content) % 2) + part)
        return len(content) - len(part)

    def text(code, value):
        return code, 2, len(value) + 1, append(value.encode() + b"\0")

    link, index = 4, []
    for p, t, z, c in itertools.product(positions or range(counts[0]), *map(range, counts[1:])):
        plane = data[p, t, z, c].astype("<u2").tobytes()
        per_centimetre = append(struct.pack("<II", round(1e4 / (pixel or 1)), 1))
        description, own = text(270, "ImageJ=1.53\nunit=um\n"), text(51123, json.dumps({"PixelSizeUm": pixel}))
        page = append(bytes(162) + plane + bytes(4))
        tags = [(256, 4, 1, columns), (257, 4, 1, rows), (258, 3, 1, 16), (259, 3, 1, 1), (262, 3, 1, 1), description]
        tags += [(273, 4, 1, page + 162), (278, 4, 1, rows), (279, 4, 1, len(plane))]
        tags += [(282, 5, 1, per_centimetre), (283, 5, 1, per_centimetre), (296, 3, 1, 3), own]
        struct.pack_into("<H" + "HHII" * 13, content, page, 13, *itertools.chain(*tags))
        struct.pack_into("<I", content, link, page)
        link = page + 158
        index.append(struct.pack("<5I", c, z, t, p, page))
    index_at = append(struct.pack("<II", 3453623, len(index)) + b"".join(index))
    struct.pack_into("<2sH", content, 0, b"II", 42)
    struct.pack_into("<8I", content, 8, 54773648, index_at, 0, 0, 0, 0, 2355492, len(header))
    path.write_bytes(content)
    return path


def write_lsm(path, volume, micrometers):
    info = np.zeros((), tifffile.TIFF.CZ_LSMINFO)
    info["MagicNumber"], info["StructureSize"] = 0x0400494C, info.nbytes
    info["DimensionChannels"] = info["DimensionTime"] = 1
    for axis, length, size in zip("ZYX", volume.shape, micrometers, strict=True):
        info[f"Dimension{axis}"], info[f"VoxelSize{axis}"] = length, size / 1e6
    tags = [(34412, 1, info.nbytes, info.tobytes(), True)]
    with tifffile.TiffWriter(path) as file:
        for plane in volume:
            file.write(plane, metadata=None, extratags=tags)
            file.write(np.zeros((3, 4, 4), np.uint8), metadata=None, subfiletype=1, photometric="rgb", planarconfig=2)
    return path


def write_stk(path, volume, size, unit, z_step):
    """MetaMorph's tags count entries, and not the integers that they hold."""
    planes = [z_step * 1000, 1000, 2451545, 0, 2451545, 0] * len(volume)
    values = struct.pack(f"<III{len(unit)}sx", round(size * 1000), 1000, len(unit) + 1, unit.encode())
    tags = [(33628, 4, 8, [0] * 8, True), (33629, 4, len(planes), planes, True), (65000, 1, len(values), values, True)]
    tifffile.imwrite(path, volume[0], metadata=None, extratags=tags, byteorder="<")
    with tifffile.TiffFile(path, is_stk=False) as file:
        uic1, uic2, at = (file.pages.first.tags[code] for code, *_ in tags)
    content = bytearray(path.read_bytes()) + volume[1:].astype("<u2").tobytes()
    struct.pack_into("<I", content, uic1.offset + 4, 4)
    entries = 3, 1, 4, at.valueoffset, 5, at.valueoffset, 6, at.valueoffset + 8
    struct.pack_into("<8I", content, uic1.valueoffset, *entries)
    struct.pack_into("<HI", content, uic2.offset + 2, 5, len(volume))
    path.write_bytes(content)
    return path


def write_czi(path, subblocks, *, micrometers=(2, 0.5, 0.25), names=(), compression=0):
    """`subblocks` are (the start along each dimension, (y, x) or (y, x, RGB)); a third item is a pyramid's factor."""
    content = bytearray()

    def segment(kind, body):
        content.extend(struct.pack("<16sqq", kind, len(body), len(body)) + body)
        return len(content) - len(body) - 32

    segment(b"ZISRAWFILE", bytes(512))
    entries = []
    for start, pixels, *factor in subblocks:
        shrink = factor[0] if factor else 1
        lengths = {"X": pixels.shape[1], "Y": pixels.shape[0]}
        kind = 3 if pixels.ndim == 3 else {"uint8": 0, "uint16": 1}[pixels.dtype.name]
        dimensions = {"X": 0, "Y": 0} | start
        entry = struct.pack("<2siqiiB5xi", b"DV", kind, len(content), 0, compression, shrink > 1, len(dimensions))
        for name, first in dimensions.items():
            stored = lengths.get(name, 1)
            entry += struct.pack("<4siifi", name.encode(), first, stored * shrink if name in "XY" else 1, 0, stored)
        data = (pixels[..., ::-1] if pixels.ndim == 3 else pixels).tobytes()
        if compression == 5:
            data = imagecodecs.zstd_encode(data)
        if compression == 6:
            data = b"\3\1\1" + imagecodecs.zstd_encode(data[::2] + data[1::2])
        segment(b"ZISRAWSUBBLOCK", (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0") + data)
        entries.append(entry)
    directory = segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    sizes = zip("ZYX", micrometers, strict=True)
    distances = "".join(f'<Distance Id="{axis}"><Value>{size / 1e6}</Value></Distance>' for axis, size in sizes)
    channels = "".join(f'<Channel Name="{name}"/>' for name in names)
    xml = (
        f"<ImageDocument><Metadata><Information><Image><Dimensions><Channels>{channels}</Channels></Dimensions></Image>"
        f"</Information><Scaling><Items>{distances}</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    metadata = segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    struct.pack_into("<ii44xqq", content, 32, 1, 0, directory, metadata)
    path.write_bytes(content)
    return path


def write_nd2(path, data, names, *, pixel=0.25, z_step=2.0):
    """`data` is uint16 (time, position, z, channel, y, x). A `pixel` of 0 is no calibration."""
    times, positions, planes, channels, rows, columns = data.shape
    points = {f"p{n}": {"dPosX": 100.0 * n} for n in range(positions)}
    experiment = {}
    for kind, parameters in (
        (4, {"uiCount": planes, "dZStep": z_step}),
        (2, {"uiCount": positions, "Points": points}),
        (1, {"uiCount": times, "dStart": 0.0, "dPeriod": 1.0, "dDuration": 1.0}),
    ):
        inner = {"ppNextLevelEx": {"next": experiment}} if experiment else {}
        experiment = {"eType": kind, "uLoopPars": parameters, **inner}
    frames = np.moveaxis(data.reshape(-1, channels, rows, columns), 1, -1).astype("<u2")
    attributes = {"uiWidth": columns, "uiHeight": rows, "uiWidthBytes": 2 * channels * columns, "uiComp": channels}
    attributes |= {"uiBpcInMemory": 16, "uiBpcSignificant": 16, "uiSequenceCount": len(frames)}
    dyes = {f"a{n}": {"sDescription": name, "pFluorescentProbe": {"m_sName": name}} for n, name in enumerate(names)}
    described = {"uiCount": channels, "sPlaneNew": dyes}
    picture = {"bCalibrated": pixel > 0, "dCalibration": float(pixel), "sPicturePlanes": described}
    chunks = {
        b"ImageAttributesLV!": _clx("SLxImageAttributes", attributes),
        b"ImageMetadataLV!": _clx("SLxExperiment", experiment),
        b"ImageMetadataSeqLV|0!": _clx("SLxPictureMetadata", picture),
        **{b"ImageDataSeq|%d!" % n: bytes(8) + frame.tobytes() for n, frame in enumerate(frames)},
    }
    content, listed = bytearray(), b""

    def chunk(name, body, name_length):
        start = len(content)
        content.extend(struct.pack("<IIQ", 0x0ABECEDA, name_length, len(body)) + name.ljust(name_length, b"\0") + body)
        return start

    chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 32)
    for name, body in chunks.items():
        # The pixels of a frame start on the next page.
        listed += name + struct.pack("<QQ", chunk(name, body, 4072), len(body))
    end = b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(content))
    chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", listed + end, 32)
    path.write_bytes(content)
    return path


def _clx(name, value):
    """A value in the binary form of Nikon's metadata."""
    kind = {bool: 1, int: 3, float: 6, str: 8, dict: 11}[type(value)]
    head = bytes([kind, len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if kind == 11:
        body = b"".join(itertools.starmap(_clx, value.items()))
        return head + struct.pack("<IQ", len(value), len(head) + 12 + len(body)) + body + bytes(8 * len(value))
    return head + (
        f"{value}\0".encode("utf-16-le") if kind == 8 else struct.pack({1: "?", 3: "<I", 6: "<d"}[kind], value)
    )


def write_lif(path, images, *, micrometers=(2, 0.5, 0.25), dyes=("DAPI", "GFP", "Cy5")):
    """`images` maps a name to (axes, array). "M" counts tiles, and "S" the blue, green and red of a camera."""
    sizes = dict(zip("ZYX", micrometers, strict=True))
    elements, blocks = "", b""
    for name, (axes, data) in images.items():
        padded = np.pad(
            data, [(0, -n % 4 if "S" in axes and a == "X" else 0) for a, n in zip(axes, data.shape, strict=True)]
        )
        dimensions = channels = ""
        for axis, count, stride in zip(axes, data.shape, padded.strides, strict=True):
            if axis in "CS":
                channels = "".join(
                    f'<ChannelDescription DataType="0" ChannelTag="{3 - n if axis == "S" else 0}" BitInc="0" Unit=""'
                    f' BytesInc="{n * stride}" Resolution="{8 * data.itemsize}" NameOfMeasuredQuantity="" Min="0"'
                    f' Max="1" LUTName="Gray" IsLUTInverted="0"><ChannelProperty><Key>DyeName</Key><Value>{dyes[n]}'
                    "</Value></ChannelProperty></ChannelDescription>"
                    for n in range(count)
                )
            else:
                number = {"X": 1, "Y": 2, "Z": 3, "T": 4, "M": 10}[axis]
                dimensions += (
                    f'<DimensionDescription DimID="{number}" NumberOfElements="{count}" Origin="0" Unit="m" BitInc="0"'
                    f' Length="{(count - 1) * sizes.get(axis, 1) / 1e6}" BytesInc="{stride}"/>'
                )
        elements += (
            f'<Element Name="{name}"><Data><Image><ImageDescription><Channels>{channels}</Channels><Dimensions>'
            f"{dimensions}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory Size="{padded.nbytes}" MemoryBlockID="{name}"/></Element>'
        )
        blocks += struct.pack("<IIBQBI", 0x70, 0, 0x2A, padded.nbytes, 0x2A, len(name))
        blocks += name.encode("utf-16-le") + padded.tobytes()
    xml = f'<LMSDataContainerHeader Version="2"><Element Name="a"><Children>{elements}</Children></Element>'
    xml += "</LMSDataContainerHeader>"
    path.write_bytes(struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le") + blocks)
    return path


def write_imaris(path, data, sizes, unit, names):
    """`data` is (time, channel, z, y, x). It gets a second level, and each array is padded, as Imaris does."""

    def describe(group, **attributes):
        group.attrs.update({key: np.frombuffer(str(value).encode(), "S1") for key, value in attributes.items()})

    with h5py.File(path, "w") as file:
        for level, time, channel in np.ndindex(2, *data.shape[:2]):
            volume = data[time, channel, :, :: level + 1, :: level + 1]
            group = file.create_group(f"DataSet/ResolutionLevel {level}/TimePoint {time}/Channel {channel}")
            group.create_dataset("Data", data=np.pad(volume, [(0, -n % 16) for n in volume.shape]), compression="gzip")
            describe(group, **{f"ImageSize{axis}": n for axis, n in zip("ZYX", volume.shape, strict=True)})
        extents = np.multiply(sizes, data.shape[2:])[::-1]
        ends = {f"Ext{end}{n}": 7 + extents[n] * (end == "Max") for n in range(3) for end in ("Min", "Max")}
        describe(file.create_group("DataSetInfo/Image"), Unit=unit, **ends)
        for channel, name in enumerate(names):
            describe(file.create_group(f"DataSetInfo/Channel {channel}"), Name=name)
    return path
