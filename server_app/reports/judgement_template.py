"""The report's sections on the last model: its mistakes, its calibration, and what each site gained."""

JUDGEMENT = """\
{% macro named(text, cell="th") %}<{{ cell }} class="name" title="{{ text }}"><bdi>{{ text }}</bdi></{{ cell }}>{% endmacro -%}
{% macro folded(id, headings, rows, name_columns=1) %}
  {% for part in (rows[:rows_shown], rows[rows_shown:]) if part %}
  {% if not loop.first %}<details><summary>{{ part | length | thousands }} more</summary>{% endif %}
  <div class="wide"><table{% if loop.first %} id="{{ id }}"{% endif %}>
    <tr>{% for heading in headings %}<th{% if loop.index <= name_columns %} class="name"{% endif %}>{{ heading }}{% endfor %}
    {% for row in part %}<tr>{{ caller(row) }}{% endfor %}
  </table></div>
  {% if not loop.first %}</details>{% endif %}
  {% endfor %}
{% endmacro -%}

{% if evaluation %}
<div class="row">
<section>
<h2>Worst confusions</h2>
<p>{{ mistakes | thousands }} of {{ evaluation.images | thousands }} images got the wrong class.
{% if confusions | length > most_confusions %}The worst {{ most_confusions }} of {{ confusions | length | thousands }} pairs are listed.{% endif %}</p>
{% call(row) folded("confusions", ["Class", "Taken for", "Images", "% of class"], confusions[:most_confusions], 2) %}
  {{ named(row.true) }}{{ named(row.predicted, "td") }}<td>{{ row.images | thousands }}<td>{{ row.percent | percent }}
{% endcall %}
</section>
<section>
<h2>Recall and precision</h2>
<p>Worst first. Recall is the share of a class's images that got its name. Precision is the share of those that got its name which belong to it.
{% if untested %}Classes without images to score on: {{ untested | thousands }}.{% endif %}</p>
{% call(row) folded("classes", ["Class", "Images", "Recall (%)", "Precision (%)"], class_rows) %}
  {{ named(row.name) }}<td>{{ row.images | thousands }}</td>{{ heat(row.recall) }}{{ heat(row.precision) }}
{% endcall %}
</section>
</div>

{% if matrix %}
<h2>Confusion matrix</h2>
<p>A row is the true class, and a column is the model's answer.</p>
<div class="wide"><table id="confusion">
  <tr class="upright"><th></th>{% for class, _ in matrix %}<th title="{{ class }}"><bdi>{{ class }}</bdi></th>{% endfor %}
  {% for class, row in matrix %}
  {% set diagonal, total = loop.index, row | sum %}
  <tr>{{ named(class) }}{% for images in row %}
    {% if images %}<td style="background: hsl({{ 205 if loop.index == diagonal else 10 }} 70% {{ (92 - 35 * images / total) | round }}%)">{{ images }}</td>
    {% else %}<td class="absent">·</td>{% endif %}{% endfor %}
  {% endfor %}
</table></div>
{% endif %}

<h2>Calibration</h2>
<p>On average the model is {{ evaluation.confidence | percent }}% sure and {{ evaluation.accuracy | percent }}% right.
{% if temperature is none %}Its probabilities are not calibrated.
{% else %}Its probabilities were calibrated, with a temperature of {{ "%.3g" | format(temperature) }}.
{% endif %}
Below the diagonal it is too sure. A larger dot stands for more images.</p>
<div class="row">
<img alt="Accuracy against confidence" src="{{ reliability_chart }}">
<div class="wide"><table id="reliability">
  <tr><th>Confidence (%)<th>Images<th>Sure (%)<th>Right (%)
  {% for bin in evaluation.bins %}{% if bin.images %}
  <tr><th>{{ (100 * loop.index0 / loop.length) | round | int }} to {{ (100 * loop.index / loop.length) | round | int }}
    <td>{{ bin.images | thousands }}<td>{{ bin.confidence | percent }}<td>{{ bin.accuracy | percent }}
  {% endif %}{% endfor %}
</table></div>
</div>
{% endif %}

{% if site_rows %}
{% set compared = site_rows | rejectattr("alone", "none") | list %}
<h2>{{ "What each site gained" if compared else "Accuracy by site" }}</h2>
<p>On the site's own test images, worst first.
{% if not compared %}In simulation, <code>report.alone=true</code> adds what it would have reached alone.{% endif %}</p>
{% call(row) folded("sites", ["Site", "Together (%)", "Alone (%)", "Gain (points)"] if compared else ["Site", "Accuracy (%)"], site_rows) %}
  {{ named(row.name) }}{{ heat(row.accuracy) }}
  {% if compared %}{{ heat(row.alone) }}<td>{{ "n/a" if none in (row.accuracy, row.alone) else "%+.1f" | format(row.accuracy - row.alone) }}{% endif %}
{% endcall %}
{% endif %}
"""
