slicerMacroBuildScriptedModule(
  NAME PFOFRegistration
  SCRIPTS
    PFOFRegistration.py
    PFOFRegistrationLib/__init__.py
    PFOFRegistrationLib/accuracy.py
    PFOFRegistrationLib/commissioning.py
    PFOFRegistrationLib/constraints.py
    PFOFRegistrationLib/course.py
    PFOFRegistrationLib/dose.py
    PFOFRegistrationLib/guides.py
    PFOFRegistrationLib/inventory.py
    PFOFRegistrationLib/series.py
  RESOURCES
    Resources/Icons/PFOFRegistration.png
  WITH_GENERIC_TESTS
  )

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT PFOFRegistration.py)
endif()
