name: napari-fedcell
display_name: FedCell
visibility: public
categories: [Annotation, Segmentation, Measurement, IO]
contributions:
  commands:
    - id: napari-fedcell.segment
      title: Segment cells
      python_name: napari_fedcell.widgets.segment.view:SegmentWidget
    - id: napari-fedcell.annotate
      title: Annotate and train
      python_name: napari_fedcell.widgets.annotate.view:AnnotateWidget
    - id: napari-fedcell.measure
      title: Measure cells
      python_name: napari_fedcell.widgets.measure.view:MeasureWidget
    - id: napari-fedcell.track
      title: Track cells
      python_name: napari_fedcell.widgets.track.view:TrackWidget
    - id: napari-fedcell.experiment
      title: Analyse an experiment
      python_name: napari_fedcell.widgets.experiment.view:ExperimentWidget
    - id: napari-fedcell.federation
      title: Train with other labs
      python_name: napari_fedcell.widgets.federation.view:FederationWidget
    - id: napari-fedcell.predict
      title: Outline lesions or grade tissue
      python_name: napari_fedcell.widgets.predict.view:PredictWidget
    - id: napari-fedcell.open_file
      title: Open a microscope file…
      python_name: napari_fedcell.widgets.launch:open_microscope_file
    - id: napari-fedcell.read
      title: Read microscope files and annotations
      python_name: napari_fedcell.widgets.readers:get_reader
    - id: napari-fedcell.write_tiff
      title: Write a calibrated label TIFF
      python_name: napari_fedcell.widgets.writers:write_label_tiff
    - id: napari-fedcell.write_rois
      title: Write ImageJ ROIs
      python_name: napari_fedcell.widgets.writers:write_imagej_rois
    - id: napari-fedcell.write_geojson
      title: Write QuPath GeoJSON
      python_name: napari_fedcell.widgets.writers:write_qupath_geojson
    - id: napari-fedcell.real_image
      title: Open a real image
      python_name: napari_fedcell.widgets.samples:load_bundled_sample
    - id: napari-fedcell.generated_cells
      title: Generate labelled cells
      python_name: napari_fedcell.widgets.samples:generate_synthetic_sample
    - id: napari-fedcell.generated_experiment
      title: Generate an experiment
      python_name: napari_fedcell.widgets.samples:generate_experiment_sample
    - id: napari-fedcell.generated_time_lapse
      title: Generate a time-lapse
      python_name: napari_fedcell.widgets.samples:generate_time_lapse_sample
    - id: napari-fedcell.labelled_cells
      title: Download real labelled cells
      python_name: napari_fedcell.widgets.samples:download_labelled_sample

  widgets:
    - {command: napari-fedcell.segment, display_name: Segment, tabify: true}
    - {command: napari-fedcell.annotate, display_name: Annotate and train, tabify: true}
    - {command: napari-fedcell.measure, display_name: Measure, tabify: true}
    - {command: napari-fedcell.track, display_name: Track, tabify: true}
    - {command: napari-fedcell.experiment, display_name: Experiment, tabify: true}
    - {command: napari-fedcell.federation, display_name: Federation, tabify: true}
    - {command: napari-fedcell.predict, display_name: Lesions and grades, tabify: true}

  menus:
    napari/layers/segment:
      - command: napari-fedcell.segment
    napari/layers/annotate:
      - command: napari-fedcell.annotate
    napari/layers/measure:
      - command: napari-fedcell.measure
      - command: napari-fedcell.experiment
    napari/layers/track:
      - command: napari-fedcell.track
    napari/file/io_utilities:
      - command: napari-fedcell.open_file

  # TIFF, PNG, JPEG and Zarr stay with napari's reader; the panels go back to the file for what it drops.
  # A reader that accepts directories would be offered for every directory, whatever its pattern.
  readers:
    - command: napari-fedcell.read
      filename_patterns: ["*.nd2", "*.czi", "*.lif", "*_seg.npy", "*.roi", "*.zip", "*.geojson"]
      accepts_directories: false

  writers:
    - command: napari-fedcell.write_tiff
      display_name: Label TIFF with pixel size
      layer_types: [labels]
      filename_extensions: [.tif, .tiff]
    - command: napari-fedcell.write_rois
      display_name: ImageJ ROIs
      layer_types: [labels]
      filename_extensions: [.zip]
    - command: napari-fedcell.write_geojson
      display_name: QuPath GeoJSON
      layer_types: [labels]
      filename_extensions: [.geojson]

  sample_data:
    - {key: real, command: napari-fedcell.real_image, display_name: Real image (from scikit-image)}
    - {key: generated, command: napari-fedcell.generated_cells, display_name: Generated cells with labels}
    - {key: translocation, command: napari-fedcell.generated_experiment, display_name: Generated experiment}
    - {key: time-lapse, command: napari-fedcell.generated_time_lapse, display_name: Generated time-lapse with labels}
    - {key: labelled, command: napari-fedcell.labelled_cells, display_name: Real cells with labels (downloads 2 MB)}
