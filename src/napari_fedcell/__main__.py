from napari_fedcell.cli import main

main()
