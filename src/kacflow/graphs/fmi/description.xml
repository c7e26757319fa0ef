<?xml version="1.0" encoding="UTF-8"?>
<fmiModelDescription fmiVersion="2.0" modelName="{{ identifier }}" guid="{{ guid }}"
  description="{{ model.description }}" generationTool="kacflow {{ version }}"
  variableNamingConvention="{{ convention }}" numberOfEventIndicators="0">
  <CoSimulation modelIdentifier="{{ identifier }}" canHandleVariableCommunicationStepSize="true"
    canInterpolateInputs="true" canNotUseMemoryManagementFunctions="true"
    canGetAndSetFMUstate="true" canSerializeFMUstate="true">
    <SourceFiles><File name="fmi2.c"/></SourceFiles>
  </CoSimulation>
  <LogCategories>
    <Category name="logStatusWarning"/>
    <Category name="logStatusError"/>
  </LogCategories>
  <DefaultExperiment startTime="{{ model.start }}" stopTime="{{ model.stop }}" stepSize="{{ model.step_size }}"/>
  <ModelVariables>
{% set first = model.parameters|length + model.inputs|length %}
{% for each in model.parameters %}
    <ScalarVariable name="{{ each.name }}" valueReference="{{ loop.index0 }}" description="{{ each.description }}" causality="parameter" variability="fixed">
      <Real start="{{ each.start }}" min="{{ each.low }}" max="{{ each.high }}"/>
    </ScalarVariable>
{% endfor %}
{% for each in model.inputs %}
    <ScalarVariable name="{{ each.name }}" valueReference="{{ model.parameters|length + loop.index0 }}" description="{{ each.description }}" causality="input">
      <Real start="{{ each.start }}"/>
    </ScalarVariable>
{% endfor %}
{% for each in model.outputs %}
    <ScalarVariable name="{{ each.name }}" valueReference="{{ first + loop.index0 }}" description="{{ each.description }}" causality="output">
      <Real/>
    </ScalarVariable>
{% endfor %}
    <ScalarVariable name="trusted" valueReference="{{ first + model.outputs|length }}" description="Whether the inputs so far are like those that the model was checked on" causality="output" variability="discrete">
      <Boolean/>
    </ScalarVariable>
  </ModelVariables>
  <ModelStructure>
{% set indices = range(first + 1, first + model.outputs|length + 2) %}
    <Outputs>
{% for index in indices %}
      <Unknown index="{{ index }}" dependencies=""/>
{% endfor %}
    </Outputs>
    <InitialUnknowns>
{% for index in indices %}
      <Unknown index="{{ index }}"/>
{% endfor %}
    </InitialUnknowns>
  </ModelStructure>
</fmiModelDescription>
