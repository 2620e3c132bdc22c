name: napari-affseg
display_name: AffSeg
categories: [Segmentation, Annotation]
contributions:
  commands:
    - id: napari-affseg.panel
      title: Train and segment
      python_name: affseg.gui.panel:Panel
    - id: napari-affseg.read
      title: Open zarr, N5, HDF5, OME-TIFF, microscopes' formats and folders of pictures
      python_name: affseg.gui.reader:get_reader
    - id: napari-affseg.write_labels
      title: Save labels as OME-Zarr, TIFF, ImageJ ROIs or GeoJSON
      python_name: affseg.gui.writer:write_labels
    - id: napari-affseg.write_image
      title: Save an image as OME-Zarr or TIFF
      python_name: affseg.gui.writer:write_image
    - id: napari-affseg.epithelium
      title: Simulated epithelium
      python_name: affseg.gui.samples:epithelium
    - id: napari-affseg.nuclei
      title: Simulated nuclei
      python_name: affseg.gui.samples:nuclei
    - id: napari-affseg.spots
      title: Simulated spots
      python_name: affseg.gui.samples:spots
    - id: napari-affseg.spots_3d
      title: Simulated spots in 3D
      python_name: affseg.gui.samples:spots_3d
  widgets:
    - command: napari-affseg.panel
      display_name: Train and segment
  readers:
    - command: napari-affseg.read
      filename_patterns: [
        "*.zarr", "*.zarr/*", "*.zarr.zip", "*.n5", "*.n5/*", "*.h5", "*.hdf", "*.hdf5", "*.ome.tif", "*.ome.tiff",
        "*.czi", "*.nd2", "*.lif", "*.ims", "*.mrc", "*.mrcs", "*.rec", "*.map", "*.st", "*.ali", "*.nii", "*.nii.gz",
        "*.roi", "*.zip", "*.geojson", "*.geojson.gz",
      ]
      accepts_directories: true
  writers:
    - command: napari-affseg.write_labels
      display_name: OME-Zarr or OME-TIFF labels, ImageJ ROIs or GeoJSON
      layer_types: [labels]
      filename_extensions: [.zarr, .tif, .tiff, .zip, .geojson]
    - command: napari-affseg.write_image
      display_name: OME-Zarr or OME-TIFF image
      layer_types: [image]
      filename_extensions: [.zarr, .tif, .tiff]
  sample_data:
    - command: napari-affseg.epithelium
      key: epithelium
      display_name: Epithelium (2D, simulated)
    - command: napari-affseg.nuclei
      key: nuclei
      display_name: Nuclei (3D, simulated)
    - command: napari-affseg.spots
      key: spots
      display_name: Spots to count (2D, simulated)
    - command: napari-affseg.spots_3d
      key: spots_3d
      display_name: Spots to count (3D, simulated)
